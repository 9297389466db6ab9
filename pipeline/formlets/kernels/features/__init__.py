"""Kernels that compute feature vectors of outlines, and distances between them."""
