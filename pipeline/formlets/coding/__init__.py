"""Encode outlines as formlet codes: pursuit, runs, sweeps and decoding."""
