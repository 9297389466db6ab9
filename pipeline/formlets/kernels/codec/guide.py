"""Build a guide: progressively less smoothed versions of an outline, from nearly convex to the original.

Curve-shortening flow takes any simple curve to a round one without self-intersection. In reverse, it extends
each branch from its base and each coil from its centre, at the correct position.
"""

import math
from typing import NamedTuple

import numpy as np

from formlets.kernels.codec.basis import TAU
from formlets.kernels.geometry.rings import Rings, compute_ring_length, resample_ring
from formlets.kernels.jit import compile_kernel

_SHORTENING = 0.02
_POINTS_PER_WIDTH = 3
_MIN_POINTS = 24
_NEARLY_CONVEX_TURNING = 1.3 * TAU


class Stage(NamedTuple):
    """A counter-clockwise ring, its length, and the typical width of its branches and of the gaps between."""

    xy: np.ndarray
    length: float
    width: float


def build_guide(xy: np.ndarray) -> list[Stage]:
    """Return the stages for a counter-clockwise ring. Each is about 2% longer than the previous one."""
    ring = Rings.from_arrays([xy])
    length = float(ring.compute_lengths()[0])
    count = int(np.clip(_POINTS_PER_WIDTH * length / _compute_mean_width(xy @ [1, 1j], length), 512, 4096))
    spacing = length / count
    points = ring.resample(count)[0]
    scratch = np.empty_like(points)
    stages = []
    while True:
        count = _run_shortening_flow(points, count, spacing, scratch, 1 - _SHORTENING)
        z = points[:count] @ [1, 1j]
        edges = z - np.roll(z, 1)
        turns = np.abs(np.angle(edges * np.roll(edges, 1).conj()))
        stage_length = float(np.abs(edges).sum())
        # Under the flow, the curvature at the tip of a branch or gap depends only on its width.
        width_at_ends = 2 * spacing * turns.sum() / (turns**2).sum()
        width = min(width_at_ends, _compute_mean_width(z, stage_length))
        stages.append(Stage(points[:count].copy(), stage_length, width))
        if count <= _MIN_POINTS or not turns.sum() > _NEARLY_CONVEX_TURNING:
            return [*reversed(stages), Stage(xy, length, stages[0].width)]


def _compute_mean_width(z: np.ndarray, length: float) -> float:
    return max(abs((z.conj() * np.roll(z, -1)).imag.sum()) / length, 1e-9)


@compile_kernel
def _run_shortening_flow(
    points: np.ndarray, count: int, spacing: float, scratch: np.ndarray, length_fraction: float
) -> int:
    """Shorten the ring in place to `length_fraction` of its length, and return its new point count."""
    length = compute_ring_length(points, 0, count)
    target_length = length_fraction * length
    while length > target_length and count > _MIN_POINTS:
        for i in range(count):
            for axis in range(2):
                neighbour_sum = (
                    points[i - 1 if i else count - 1, axis] + points[i + 1 if i + 1 < count else 0, axis]
                )
                scratch[i, axis] = 0.6 * points[i, axis] + 0.2 * neighbour_sum
        length = compute_ring_length(scratch, 0, count)
        new_count = min(max(math.floor(length / spacing + 0.5), _MIN_POINTS), count)
        resample_ring(scratch, 0, count, length, 0.0, points[:new_count])
        count = new_count
    return count
