"""Kernels that apply formlets, rank candidates and refine codes."""
