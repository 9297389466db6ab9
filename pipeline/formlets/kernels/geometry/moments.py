"""Area moments of rings: area, centroid and covariance."""

import numpy as np

from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_kernel


def compute_area_moments(rings: Rings) -> np.ndarray:
    """Return the integrals of (1, x, y)ᵀ (1, x, y) over each ring's interior, of shape (rings, 3, 3).

    They are additive over parts. They lose precision if the origin is far from the rings.
    """
    out = np.zeros((len(rings), 3, 3))
    _compute_area_moments(rings.xy, rings.offsets, out)
    return out * np.sign(out[:, :1, :1])


def compute_centroids_and_covariances(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return centroids (..., 2) and covariances (..., 2, 2) from the result of `compute_area_moments`."""
    means = moments / moments[..., :1, :1]
    return means[..., 0, 1:], means[..., 1:, 1:] - means[..., 1:, :1] * means[..., :1, 1:]


def compute_whitening_matrix(ring: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix that gives a ring's area the same second moment in every direction."""
    moments = compute_area_moments(Rings.from_arrays([ring - ring.mean(axis=0)]))[0]
    _, covariance = compute_centroids_and_covariances(moments)
    variances, axes = np.linalg.eigh(covariance)
    return axes / np.sqrt(np.maximum(variances, 1e-12 * variances[1])) @ axes.T


@compile_kernel
def _compute_area_moments(xy: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for ring in range(len(out)):
        for i in range(offsets[ring], offsets[ring + 1]):
            j = i + 1 if i + 1 < offsets[ring + 1] else offsets[ring]
            # Each edge makes a triangle with the origin.
            a = (1.0, xy[i, 0], xy[i, 1])
            b = (1.0, xy[j, 0], xy[j, 1])
            origin = (1.0, 0.0, 0.0)
            weight = (a[1] * b[2] - a[2] * b[1]) / 24
            for r in range(3):
                for c in range(3):
                    corners = a[r] * a[c] + b[r] * b[c] + origin[r] * origin[c]
                    sums = (a[r] + b[r] + origin[r]) * (a[c] + b[c] + origin[c])
                    out[ring, r, c] += weight * (corners + sums)
