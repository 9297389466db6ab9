"""Thin-plate splines through complex points."""

import numpy as np


def _evaluate_kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    differences = a[:, None] - b
    squares = differences.real**2 + differences.imag**2
    return squares * np.log(squares + (squares == 0)) / 2


def _build_affine_terms(z: np.ndarray) -> np.ndarray:
    return np.c_[np.ones(len(z)), z.real, z.imag]


def _build_system(source: np.ndarray, smoothing: float) -> np.ndarray:
    affine = _build_affine_terms(source)
    radial = _evaluate_kernel(source, source) + smoothing * np.eye(len(source))
    return np.block([[radial, affine], [affine.T, np.zeros((3, 3))]])


def compute_bending_energy_matrix(source: np.ndarray) -> np.ndarray:
    """Return the matrix of the quadratic form that gives a target's bending energy, up to a factor."""
    return np.linalg.pinv(_build_system(source, 0), 1e-13, hermitian=True)[:-3, :-3]


def compute_spline_weights(source: np.ndarray, points: np.ndarray, smoothing: float = 1e-9) -> np.ndarray:
    """Return the matrix that maps a target configuration to its spline's values at `points`."""
    terms = np.c_[_evaluate_kernel(points, source), _build_affine_terms(points)]
    return np.linalg.solve(_build_system(source, smoothing), terms.T)[:-3].T
