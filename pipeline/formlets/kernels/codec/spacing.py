"""Keep the working points evenly spaced in arc length on a curve with a non-uniform parameter t.

Parameters are in turns, within [0, 1), and increase cyclically from any start.
"""

import math

import numpy as np

from formlets.kernels.codec.view import A_RESIDUAL, X, Y
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.simd import LANES, load, store

_MAX_SPACING_RATIO = 1.25


@compile_inline
def _interpolate_parameter(t: np.ndarray, i: int, fraction: float) -> float:
    gap = float(t[i + 1 if i + 1 < len(t) else 0]) - t[i]
    value = t[i] + fraction * (gap + 1 if gap < -1e-4 else gap)
    return value - 1 if value >= 1 else value


@compile_routine
def compute_midpoints(t: np.ndarray, out: np.ndarray) -> None:
    """Write the parameter midway between each point and the next to `out`."""
    for i in range(len(t)):
        out[i] = _interpolate_parameter(t, i, 0.5)


@compile_routine
def adjust_spacing(view: np.ndarray, midpoints: np.ndarray, t: np.ndarray, work: np.ndarray) -> bool:
    """Adjust `t` to space the view's points evenly. Return False, with `t` unchanged, if they nearly are.

    Lengths are measured through `midpoints`. A spike between two working points increases that length, so
    it receives working points, whose residuals then remove it.
    """
    m = len(t)
    old_t = work[0][:m]
    first_half = work[1]
    lengths = work[2]
    length = max_length = 0.0
    for i in range(m):
        j = i + 1 if i + 1 < m else 0
        x = midpoints[X, i]
        y = midpoints[Y, i]
        first_half[i] = math.sqrt((x - view[X, i]) ** 2 + (y - view[Y, i]) ** 2)
        lengths[i] = first_half[i] + math.sqrt((x - view[X, j]) ** 2 + (y - view[Y, j]) ** 2)
        length = length + lengths[i]
        max_length = max(max_length, lengths[i])
        old_t[i] = t[i]
    spacing = length / m
    if not max_length > _MAX_SPACING_RATIO * spacing:
        return False
    j = 0
    arc_length = 0.0
    for i in range(1, m):
        while j < m - 1 and arc_length + lengths[j] <= i * spacing:
            arc_length += lengths[j]
            j += 1
        offset = i * spacing - arc_length - first_half[j]
        half = first_half[j] if offset < 0 else lengths[j] - first_half[j]
        t[i] = _interpolate_parameter(old_t, j, 0.5 + 0.5 * offset / (half + 1e-30))
    return True


@compile_routine
def rotate_to_anchor(views: np.ndarray, matches: np.ndarray, t: np.ndarray, work: np.ndarray) -> int:
    """Rotate `t` and `views` to start at a well-matched point, which anchors the match. Return its match."""
    m = len(t)
    view = views[0]
    first = 0
    min_cost = np.inf
    for i in range(3, m - 3):
        cost = 0.0
        for k in range(i - 3, i + 4):
            cost += view[A_RESIDUAL, k] ** 2
        if cost < min_cost and matches[0, i + 3] - matches[0, i - 3] >= 4:
            first = i
            min_cost = cost
    _rotate_values(t, first, work[0])
    for depth in range(len(views)):
        for channel in range(views.shape[1]):
            _rotate_values(views[depth, channel], first, work[0])
    return matches[0, first]


@compile_routine
def _rotate_values(values: np.ndarray, first: int, scratch: np.ndarray) -> None:
    m = len(values)
    for i in range(0, m, LANES):
        store(scratch, i, load(values, i, LANES))
        store(scratch, m + i, load(values, i, LANES))
    for i in range(0, m, LANES):
        store(values, i, load(scratch, first + i, LANES))


def resample_parameters(t: np.ndarray, curves: Rings, start_t: np.ndarray, points: int) -> np.ndarray:
    """Return t (curves, points) at equal arc lengths from `start_t`, given fine traces from t = 0."""
    out = np.empty((len(curves), points), np.float32)
    out[:, 0] = start_t
    _resample_parameters(t, curves.xy, curves.offsets, np.empty((2, int(curves.counts.max()) + 1)), out)
    return out


@compile_inline
def _interpolate_linear(x: float, xs: np.ndarray, ys: np.ndarray, j: int) -> tuple[float, int]:
    """Return the interpolated y at `x`, and the index of its interval. The search resumes at interval `j`."""
    j = j if xs[j] <= x else 0
    while j < len(xs) - 2 and xs[j + 1] <= x:
        j += 1
    return ys[j] + (x - xs[j]) / (xs[j + 1] - xs[j] + 1e-300) * (ys[j + 1] - ys[j]), j


@compile_kernel
def _resample_parameters(
    ts: np.ndarray, xy: np.ndarray, offsets: np.ndarray, work: np.ndarray, out: np.ndarray
) -> None:
    for curve in range(len(out)):
        first = offsets[curve]
        n = offsets[curve + 1] - offsets[curve]
        t = work[0][: n + 1]
        arc = work[1][: n + 1]
        t[n] = 1
        arc[0] = 0
        for i in range(n):
            a = first + i
            b = first + (i + 1 if i + 1 < n else 0)
            t[i] = ts[a]
            arc[i + 1] = arc[i] + math.sqrt((xy[b, 0] - xy[a, 0]) ** 2 + (xy[b, 1] - xy[a, 1]) ** 2)
        start, j = _interpolate_linear(np.float64(out[curve, 0]), t, arc, 0)
        for i in range(out.shape[1]):
            position = start + i * (arc[n] / out.shape[1])
            out[curve, i], j = _interpolate_linear(
                position if position < arc[n] else position - arc[n], arc, t, j
            )
