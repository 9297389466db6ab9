"""Transform rings between input coordinates and the normalised plane of a formlet code."""

import numpy as np

from formlets.kernels.geometry.distance import SIZE_POINTS
from formlets.kernels.geometry.rings import Rings, wrap_index
from formlets.kernels.jit import compile_inline, compile_kernel


def to_canonical_order(rings: Rings) -> Rings:
    """Return the same rings, each counter-clockwise from its leftmost (then lowest) vertex.

    Only the vertex order changes, so the result is bit-identical for any start and direction. If a ring
    touches itself at that vertex, or its signed area is 0, the following vertices break the tie.
    """
    out = np.empty_like(rings.xy)
    _to_canonical_order(rings.xy, rings.offsets, out)
    return Rings(out, rings.offsets)


@compile_inline
def _is_lexicographically_less(xy: np.ndarray, i: int, step: int, j: int, other_step: int) -> bool:
    """Compare the vertex sequence from i by `step` with the one from j by `other_step`."""
    for _ in range(len(xy)):
        for axis in range(2):
            if xy[i, axis] != xy[j, axis]:
                return bool(xy[i, axis] < xy[j, axis])
        i = wrap_index(i + step, len(xy))
        j = wrap_index(j + other_step, len(xy))
    return False


@compile_kernel
def _to_canonical_order(points: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for ring in range(len(offsets) - 1):
        xy = points[offsets[ring] : offsets[ring + 1]]
        start = 0
        step = 1
        for i in range(len(xy)):
            for direction in (1, -1):
                if _is_lexicographically_less(xy, i, direction, start, step):
                    start = i
                    step = direction
        a = start
        area = 0.0
        for _ in range(len(xy)):
            b = wrap_index(a + step, len(xy))
            x = xy[start, 0]
            y = xy[start, 1]
            area = area + (xy[a, 0] - x) * (xy[b, 1] - y) - (xy[a, 1] - y) * (xy[b, 0] - x)
            a = b
        for i in range(offsets[ring], offsets[ring + 1]):
            out[i, 0] = xy[a, 0]
            out[i, 1] = xy[a, 1]
            a = wrap_index(a - step if area < 0 else a + step, len(xy))


def to_plane(rings: Rings, frame: str) -> tuple[Rings, np.ndarray]:
    """Centre the rings and scale them to size 1, in canonical order.

    The `frame` "paper" scales x and y independently; "uniform" scales them equally.

    Return the rings and the inverse affine maps, of shape (rings, 2, 3).
    """
    rings = to_canonical_order(rings)
    samples = rings.resample(SIZE_POINTS)
    variance = samples.var(axis=1)
    if frame == "uniform":
        variance[:] = variance.mean(axis=1, keepdims=True)
    maps = np.zeros((len(rings), 2, 3))
    maps[:, [0, 1], [0, 1]] = np.sqrt(SIZE_POINTS * variance)
    maps[:, :, 2] = samples.mean(axis=1)
    return rings.translate(-maps[:, :, 2]).scale(1 / np.diagonal(maps, axis1=1, axis2=2)), maps


def from_plane(xy: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Map points of shape (..., 2) from the normalised plane to input coordinates."""
    return xy[..., :1] * frame[:, 0] + xy[..., 1:] * frame[:, 1] + frame[:, 2]
