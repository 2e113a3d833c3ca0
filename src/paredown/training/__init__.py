"""The only training loop, and what it asks of a thing to be trained."""
