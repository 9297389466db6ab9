"""Detect rings with a protrusion, neck or slit narrower than a given width."""

import math

import numpy as np

from formlets.kernels.jit import compile_kernel, compile_routine

_MAX_ARC_TO_CHORD_RATIO = 6.0
"""Maximum ratio of arc length to Euclidean distance between two points near a tip."""
_OPPOSING_COSINE = -0.95
"""Two edges are opposing if the cosine of the angle between them is below this."""


def are_thick(z: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `z` whose rings are nowhere narrower than `widths`.

    Each row holds equally spaced complex points. The tip of a wedge does not count as narrow.
    """
    result = np.empty(len(z), bool)
    _are_thick(np.ascontiguousarray(z), np.ascontiguousarray(widths, float), result)
    return result


@compile_kernel
def _are_thick(z: np.ndarray, widths: np.ndarray, result: np.ndarray) -> None:
    for row in range(len(z)):
        result[row] = _is_thick(z[row], widths[row])


@compile_routine
def _is_thick(ring: np.ndarray, width: float) -> bool:
    count = len(ring)
    step = 0.0
    for i in range(count):
        step = max(step, abs(ring[i] - ring[i - 1]))
    for i in range(count):
        tangent = ring[(i + 1) % count] - ring[i - 1]
        index_offset = 2
        while index_offset < count - 2:
            start = ring[(i + index_offset) % count]
            edge = ring[(i + index_offset + 1) % count] - start
            offset = ring[i] - start
            fraction = min(max((offset * edge.conjugate()).real / (edge.real**2 + edge.imag**2), 0.0), 1.0)
            gap = offset - fraction * edge
            distance = math.sqrt(gap.real**2 + gap.imag**2)
            if distance < width:
                arc = step * min(index_offset + fraction, count - index_offset - fraction)
                is_opposing = (tangent * edge.conjugate()).real < _OPPOSING_COSINE * abs(tangent) * abs(edge)
                if arc > _MAX_ARC_TO_CHORD_RATIO * distance or (is_opposing and arc > 2 * distance):
                    return False
            # The skipped edges cannot be closer than `width`.
            index_offset += max(1, int((distance - width) / step))
    return True
