"""Multivariate linear models with permutation tests, independent of what the responses are."""
