"""Shapelet pursuit (Dubinskiy and Zhu), the baseline that the formlet paper compares completion with."""

import numpy as np

from formlets.coding.pursuit.loop import fit_visible_embryos

POSITIONS = SCALES = 128


def evaluate_shapelet(t: np.ndarray, position: np.ndarray | float, scale: np.ndarray | float) -> np.ndarray:
    """Evaluate the paper's Eq. 1 at the periodic outline parameter `t`."""
    u = ((t - position + 0.5) % 1 - 0.5) / scale
    return np.exp(-(u**2) / 2 + 2j * np.pi * u)


def shapelet_pursuit(
    outlines: np.ndarray, count: int = 32, ridge: float = 0.01, ellipses: np.ndarray | None = None
) -> np.ndarray:
    """Add to the ellipse, one at a time, the shapelet and 2 × 2 matrix that best fit the visible points.

    Parameters
    ----------
    outlines : ndarray of shape (outlines, points, 2)
        Evenly spaced points, NaN where hidden.
    count : int
        Number of shapelets.
    ridge : float
        Regularisation that prevents fitting an almost hidden shapelet by its tail alone.
    ellipses : ndarray of shape (outlines, 3, 2), optional
        Initial ellipses. By default they are fitted to the visible points.

    Returns
    -------
    ndarray of shape (outlines, 1 + count, points, 2)
        The curves with 0 to `count` shapelets.
    """
    t = np.arange(outlines.shape[1]) / outlines.shape[1]
    visible = np.isfinite(outlines).all(axis=2)
    positions = np.arange(POSITIONS)[:, None, None] / POSITIONS
    scales = np.arange(1, SCALES + 1)[:, None] / SCALES
    z = evaluate_shapelet(t, positions, scales).reshape(-1, len(t))
    # Truncate each shapelet's tail: it is negligible for the fit and only slows the arithmetic.
    atoms = np.where(np.abs(z[:, None]) > 1e-12, np.stack([z.real, z.imag], axis=1), 0)
    curves = np.empty((len(outlines), 1 + count, *outlines.shape[1:]))
    ellipses = fit_visible_embryos(outlines, visible) if ellipses is None else ellipses
    curves[:, 0] = np.c_[np.ones_like(t), np.cos(2 * np.pi * t), np.sin(2 * np.pi * t)] @ ellipses
    for target, is_visible, history in zip(outlines, visible, curves, strict=True):
        visible_atoms = atoms[..., is_visible]
        inverses = np.linalg.inv(visible_atoms @ visible_atoms.swapaxes(1, 2) + ridge * np.eye(2))
        for k in range(count):
            residuals = (target - history[k])[is_visible]
            correlations = (visible_atoms.reshape(-1, is_visible.sum()) @ residuals).reshape(-1, 2, 2)
            matrices = inverses @ correlations
            best = np.einsum("nij,nij->n", matrices, correlations).argmax()
            history[k + 1] = history[k] + atoms[best].T @ matrices[best]
    return curves
