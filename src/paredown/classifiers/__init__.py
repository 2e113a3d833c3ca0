"""Teaches image classifiers that are held whole, from generated images or from real ones."""
