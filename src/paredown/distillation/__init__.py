"""A student learns its teacher's predictions."""
