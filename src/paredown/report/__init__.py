"""Shows a record as a table, a page and a model card."""
