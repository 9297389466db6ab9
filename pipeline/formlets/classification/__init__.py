"""Supervised classification and clustering of shapes."""
