"""A *view* is the input of a search: a curve's working points with their weighted residuals.

It is a float32 array of shape (CHANNELS, points). Each point has two weight vectors, a and b, and
a residual along each. After a displacement d, the point's cost is
``(residual_a − a · d)² + (residual_b − b · d)²``, so any per-point weighting can be expressed.
"""

import numpy as np

from formlets.kernels.linalg import allocate_zeros

X, Y, AX, AY, A_RESIDUAL, BX, BY, B_RESIDUAL = range(8)
CHANNELS = 8


def build_fixed_views(curves: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return views with the paper's fixed correspondence and unweighted point-to-point residuals.

    `curves` and `targets` have shape (curves, 2, points).
    """
    views = allocate_zeros(len(curves), CHANNELS, curves.shape[2])
    views[:, [X, Y]] = curves
    views[:, [A_RESIDUAL, B_RESIDUAL]] = targets - curves
    views[:, [AX, BY]] = 1
    return views
