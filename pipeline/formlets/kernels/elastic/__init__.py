"""Kernels for the elastic matching of closed curves."""
