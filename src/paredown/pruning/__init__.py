"""Chooses what to remove, and repairs what stays."""
