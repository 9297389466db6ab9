"""Sample outlines invariantly to pose, start point and reflection."""

import math

import numpy as np

from formlets.kernels.geometry.arc_length import find_farthest_positions, interpolate_points
from formlets.kernels.geometry.normalisation import to_canonical_order
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_kernel

POINTS = 512
"""Number of equally spaced points on a sampled outline."""
_DENSE_STEPS = np.arange(2 * POINTS) / (2 * POINTS)


def sample_standard_curves(rings: Rings) -> np.ndarray:
    """Return float32 curves of shape (rings, 2, `POINTS`), with x in the first row and y in the second.

    Each is centred, has an RMS radius of 1, and runs counter-clockwise from its farthest vertex, which lies
    on the x axis. A ring and its mirror image give the same curve.
    """
    rings = to_canonical_order(rings)
    unmirrored = np.zeros(len(rings), bool)
    starts = find_farthest_positions(rings, unmirrored)
    dense = interpolate_points(rings, starts[:, None] + _DENSE_STEPS, unmirrored)
    curves = np.empty((len(rings), 2, POINTS), np.float32)
    _standardise_curves(dense, curves)
    return curves


@compile_kernel
def _standardise_curves(dense: np.ndarray, curves: np.ndarray) -> None:
    count = 2 * POINTS
    for row in range(len(dense)):
        z = dense[row]
        centre = 0j
        for point in range(count):
            centre += z[point]
        centre /= count
        direction = (z[0] - centre).conjugate()
        squares = 0.0
        handedness = 0.0
        for point in range(count):
            z[point] = (z[point] - centre) * direction
            squares += z[point].real ** 2 + z[point].imag ** 2
            handedness += z[point].imag * z[point].real ** 2
        scale = 1 / (4 * math.sqrt(squares / count))
        sign = -1 if handedness < 0 else 1
        for point in range(POINTS):
            middle = sign * 2 * point
            total = z[(middle - 1) & (count - 1)] + z[(middle + 1) & (count - 1)]
            total += z[middle & (count - 1)] + z[middle & (count - 1)]
            curves[row, 0, point] = total.real * scale
            curves[row, 1, point] = total.imag * scale * sign
