"""Outline completion, contour grouping and shape synthesis."""
