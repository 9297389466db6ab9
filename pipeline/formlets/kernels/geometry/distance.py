"""Point-to-curve and curve-to-curve distances."""

import math

import numpy as np

from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_kernel
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import fill_like, load, maximum, minimum, reduce_max, reduce_min, store

SAMPLES = 512
SIZE_POINTS = 128
_LANES = 16
_GROUP_SIZE = 8


def compute_ring_sizes(rings: Rings) -> np.ndarray:
    """Return eight times the RMS radius of 128 equally spaced points. It is 1 in the paper's frame."""
    return np.sqrt(SIZE_POINTS * rings.resample(SIZE_POINTS).var(axis=1).mean(axis=1))


def compute_squared_distances(points: np.ndarray, rings: Rings) -> np.ndarray:
    """Return the squared distance from each of `points`, of shape (rings, n, 2), to its ring.

    n must be a multiple of 16.

    The arithmetic is float32 about each ring's first vertex, so coordinates should be near unit size.
    """
    max_point_count = int(rings.counts.max(initial=0))
    out = np.empty(points.shape[:2], np.float32)
    edges = allocate_zeros(max_point_count, 5)
    boxes = allocate_zeros(max_point_count // _GROUP_SIZE + 1, 4)
    scratch = allocate_zeros(2, points.shape[1]), edges, boxes
    _compute_squared_distances(np.ascontiguousarray(points), rings.xy, rings.offsets, *scratch, out)
    return out


def compute_hausdorff_distance(a: Rings, b: Rings, samples: int = SAMPLES) -> np.ndarray:
    """Return the L2 Hausdorff distance between each pair of rings.

    It is the root of the mean squared distance from equally spaced samples of each curve to the other curve.
    """
    a_to_b, b_to_a = (compute_squared_distances(p.resample(samples, 0.5), q) for p, q in ((a, b), (b, a)))
    return np.sqrt((a_to_b.mean(axis=1, dtype=float) + b_to_a.mean(axis=1, dtype=float)) / 2)


def estimate_max_hausdorff_distance(a: Rings, b: Rings) -> np.ndarray:
    """Return an approximate upper bound on `compute_hausdorff_distance` over all start points."""
    phases = 8
    means = (
        compute_squared_distances(p.resample(SAMPLES * phases), q)
        .reshape(len(p), SAMPLES, phases)
        .mean(axis=1, dtype=float)
        for p, q in ((a, b), (b, a))
    )
    # The 1% margin covers intermediate phases, and the effect of the start on `compute_ring_sizes`.
    return 1.01 * np.sqrt(sum(mean.max(axis=1) for mean in means) / 2)


@compile_kernel
def _compute_squared_distances(
    points: np.ndarray,
    xy: np.ndarray,
    offsets: np.ndarray,
    query: np.ndarray,
    edges: np.ndarray,
    boxes: np.ndarray,
    out: np.ndarray,
) -> None:
    for ring in range(len(points)):
        first = offsets[ring]
        count = offsets[ring + 1] - offsets[ring]
        groups = (count + _GROUP_SIZE - 1) // _GROUP_SIZE
        x0 = xy[first, 0]
        y0 = xy[first, 1]
        for i in range(points.shape[1]):
            query[0, i] = points[ring, i, 0] - x0
            query[1, i] = points[ring, i, 1] - y0
        for g in range(groups):
            left = right = xy[first + g * _GROUP_SIZE, 0] - x0
            bottom = top = xy[first + g * _GROUP_SIZE, 1] - y0
            for e in range(g * _GROUP_SIZE, min((g + 1) * _GROUP_SIZE, count)):
                a = first + e
                b = first + e + 1 if e + 1 < count else first
                x = xy[b, 0] - x0
                y = xy[b, 1] - y0
                ex = xy[a, 0] - xy[b, 0]
                ey = xy[a, 1] - xy[b, 1]
                edges[e, 0] = x
                edges[e, 1] = y
                edges[e, 2] = ex
                edges[e, 3] = ey
                edges[e, 4] = 1 / (ex * ex + ey * ey + 1e-30)
                left = min(left, x)
                right = max(right, x)
                bottom = min(bottom, y)
                top = max(top, y)
            boxes[g, 0] = left
            boxes[g, 1] = right
            boxes[g, 2] = bottom
            boxes[g, 3] = top

        # Each vector starts at the previous vector's nearest group, so that most boxes are pruned.
        start_group = 0
        for i in range(0, points.shape[1], _LANES):
            px = load(query, (0, i), _LANES)
            py = load(query, (1, i), _LANES)
            west = reduce_min(px)
            east = reduce_max(px)
            south = reduce_min(py)
            north = reduce_max(py)
            best = fill_like(px, math.inf)
            worst = np.float32(math.inf)
            g = start_group
            for _ in range(groups):
                gap_x = max(boxes[g, 0] - east, west - boxes[g, 1], np.float32(0))
                gap_y = max(boxes[g, 2] - north, south - boxes[g, 3], np.float32(0))
                if gap_x * gap_x + gap_y * gap_y < worst:
                    for e in range(g * _GROUP_SIZE, min((g + 1) * _GROUP_SIZE, count)):
                        dx = px - edges[e, 0]
                        dy = py - edges[e, 1]
                        along = minimum(maximum((dx * edges[e, 2] + dy * edges[e, 3]) * edges[e, 4], 0), 1)
                        dx = dx - along * edges[e, 2]
                        dy = dy - along * edges[e, 3]
                        best = minimum(best, dx * dx + dy * dy)
                    if reduce_max(best) < worst:
                        worst = reduce_max(best)
                        start_group = g
                g = g + 1 if g + 1 < groups else 0
            store(out, (ring, i), best)
