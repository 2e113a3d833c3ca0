"""Measures models side by side under one protocol."""
