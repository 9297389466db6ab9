"""Formlet pursuit on NumPy arrays."""
