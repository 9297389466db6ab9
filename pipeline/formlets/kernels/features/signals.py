"""Pose-invariant signals along an outline, such as turning angle and thickness."""

from typing import Any

import numpy as np

from formlets.kernels.features.sampling import POINTS
from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES, Vector, fill_like, load, maximum, minimum, reduce_sum, sqrt, store

_TURNING_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_ROUGHNESS_STEPS = (2, 4, 8)
SIGNALS = (
    *(f"turning{steps}" for steps in _TURNING_STEPS),
    *(f"roughness{steps}" for steps in _ROUGHNESS_STEPS),
    *("bending", "thickness", "clearance", "depth", "reach", "radius", "whitened_radius"),
    *("straightness", "opposite"),
)
"""docs/features.md defines the signals. A numeric suffix is a scale, in steps between the `POINTS`."""
LEVELS = 7
"""Number of levels in the smoothing pyramid. Level 1 has a width of one step, and each level doubles it."""

_ROUGHNESS = SIGNALS.index("roughness2")
_BENDING = SIGNALS.index("bending")
_THICKNESS = SIGNALS.index("thickness")
_CLEARANCE = SIGNALS.index("clearance")
_DEPTH = SIGNALS.index("depth")
_REACH = SIGNALS.index("reach")
_RADIUS = SIGNALS.index("radius")
_WHITENED_RADIUS = SIGNALS.index("whitened_radius")
_STRAIGHTNESS = SIGNALS.index("straightness")
_OPPOSITE = SIGNALS.index("opposite")
_EPSILON = 1e-12
_STRIDE = 4
"""Non-local signals compare each point with every fourth point of the curve."""


def compute_signals(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `SIGNALS` of standard curves, of shape (curves, signals, points), and their lengths.

    The lengths are those of the curve at each of the `LEVELS` of smoothing.
    """
    signals = allocate_zeros(len(curves), len(SIGNALS), POINTS)
    lengths = np.empty((len(curves), LEVELS), np.float32)
    pyramid = allocate_zeros(LEVELS, 2, 2 * POINTS)
    _compute_signals(curves, pyramid, allocate_zeros(3, 2 * POINTS), signals, lengths)
    # These signals span orders of magnitude. The offsets suppress imperceptible differences near 0.
    for rows, floor in ((slice(_ROUGHNESS, _BENDING + 1), 0.01), (_THICKNESS, 0.02)):
        signals[:, rows] = np.log(signals[:, rows] + np.float32(floor)) / 3
    return signals, lengths


# Each scratch row holds two consecutive copies of its values, so that a vector load may start at any point.
@compile_inline
def _load_cyclic(row: np.ndarray, point: int) -> Vector:
    """Load from a doubled row, at an index that may be negative or past the end."""
    return load(row, point & (POINTS - 1), LANES)


@compile_inline
def store_twice(row: np.ndarray, point: int, values: Vector) -> None:
    store(row, point, values)
    store(row, point + POINTS, values)


@compile_routine
def apply_binomial_filter(source: np.ndarray, spacing: int, target: np.ndarray) -> None:
    """Apply the binomial filter of five taps, which lie `spacing` points apart."""
    for point in range(0, POINTS, LANES):
        near = _load_cyclic(source, point - spacing) + _load_cyclic(source, point + spacing)
        far = _load_cyclic(source, point - 2 * spacing) + _load_cyclic(source, point + 2 * spacing)
        store_twice(target, point, 0.375 * _load_cyclic(source, point) + 0.25 * near + 0.0625 * far)


@compile_inline
def _compute_chord(curve: np.ndarray, start: int, end: int) -> Any:
    dx = _load_cyclic(curve[0], end) - _load_cyclic(curve[0], start)
    dy = _load_cyclic(curve[1], end) - _load_cyclic(curve[1], start)
    return dx, dy


@compile_routine
def _compute_turning(curve: np.ndarray, steps: int, target: np.ndarray) -> None:
    """Store 4 tan(θ/4), a cheap approximation of the angle θ between the chords behind and ahead."""
    for point in range(0, POINTS, LANES):
        x, y = _compute_chord(curve, point - steps, point)
        u, v = _compute_chord(curve, point, point + steps)
        product = sqrt((x * x + y * y) * (u * u + v * v))
        # The factor 1.0001 keeps the value continuous, through 0, where the chords are antiparallel.
        base = 1.0001 * product + (x * u + y * v) + _EPSILON
        store_twice(target, point, 4 * (x * v - y * u) / (base + sqrt(2 * product * base)))


@compile_routine
def _compute_local_rms(work: np.ndarray, target: np.ndarray) -> None:
    """Store the root of a moving average of the squares in ``work[1]``, over about 5% of the ring."""
    apply_binomial_filter(work[1], 1, work[2])
    apply_binomial_filter(work[2], 2, work[1])
    apply_binomial_filter(work[1], 4, work[2])
    apply_binomial_filter(work[2], 8, work[1])
    for point in range(0, POINTS, LANES):
        store(target, point, sqrt(_load_cyclic(work[1], point)))


@compile_routine
def _compute_roughness(work: np.ndarray, steps: int, target: np.ndarray) -> None:
    """Store the local RMS deviation of the turning angle in ``work[0]`` from its smoothed trend."""
    apply_binomial_filter(work[0], steps, work[1])
    apply_binomial_filter(work[1], 2 * steps, work[2])
    for point in range(0, POINTS, LANES):
        detail = _load_cyclic(work[0], point) - _load_cyclic(work[2], point)
        store_twice(work[1], point, detail * detail)
    _compute_local_rms(work, target)


@compile_routine
def _compute_nonlocal_signals(curve: np.ndarray, signals: np.ndarray) -> None:
    """Store thickness, clearance, depth and reach, which relate the whole curve to each tangent."""
    for point in range(0, POINTS, 16):
        x = load(curve[0], point, 16)
        y = load(curve[1], point, 16)
        u = load(curve[0], point + _STRIDE, 16) - load(curve[0], point + POINTS - _STRIDE, 16)
        v = load(curve[1], point + _STRIDE, 16) - load(curve[1], point + POINTS - _STRIDE, 16)
        inverse = 1 / sqrt(u * u + v * v + _EPSILON)
        u = u * inverse
        v = v * inverse
        inner = outer = depth = reach = fill_like(x, 0.0)
        for other in range(point + _STRIDE, point + POINTS, _STRIDE):
            dx = load(curve[0], other, 16) - x
            dy = load(curve[1], other, 16) - y
            height = u * dy - v * dx
            # Half the curvature of the circle that is tangent at this point and passes through `other`.
            curvature = height / (dx * dx + (dy * dy + 1e-3))
            inner = maximum(inner, curvature)
            outer = minimum(outer, curvature)
            depth = minimum(depth, height)
            reach = maximum(reach, height)
        store(signals[_THICKNESS], point, 1 / (1 + 2 * inner))
        store(signals[_CLEARANCE], point, 1 / (1 - 2 * outer))
        store(signals[_DEPTH], point, sqrt(0.01 - depth))
        store(signals[_REACH], point, 0.5 * reach)


@compile_routine
def _compute_radii(curve: np.ndarray, signals: np.ndarray) -> None:
    """Store each point's distance from the centre, before and after whitening the curve."""
    real = 0.0
    imaginary = 0.0
    for point in range(0, POINTS, LANES):
        x = _load_cyclic(curve[0], point)
        y = _load_cyclic(curve[1], point)
        real += reduce_sum(x * x - y * y) / POINTS
        imaginary += reduce_sum(2 * x * y) / POINTS
    inverse = 1 / (1.002 - real * real - imaginary * imaginary)
    for point in range(0, POINTS, LANES):
        x = _load_cyclic(curve[0], point)
        y = _load_cyclic(curve[1], point)
        square = x * x + y * y
        store(signals[_RADIUS], point, sqrt(square))
        whitened = 1.001 * square - real * (x * x - y * y) - 2 * imaginary * x * y
        store(signals[_WHITENED_RADIUS], point, sqrt(whitened * inverse))


@compile_routine
def _compute_chord_lengths(curve: np.ndarray, steps: int, scale: float, target: np.ndarray) -> float:
    """Store `scale` times the length of the chord over `steps` points to each side. Return its mean."""
    mean = 0.0
    for point in range(0, POINTS, LANES):
        x, y = _compute_chord(curve, point - steps, point + steps)
        length = scale * sqrt(x * x + y * y)
        store(target, point, length)
        mean += reduce_sum(length) / POINTS
    return mean


@compile_routine
def fill_pyramid(curve: np.ndarray, pyramid: np.ndarray) -> None:
    """Copy `curve` into level 0 of `pyramid` as doubled rows, and smooth each level into the next."""
    for axis in range(2):
        for point in range(0, POINTS, LANES):
            store_twice(pyramid[0, axis], point, load(curve[axis], point, LANES))
        for level in range(1, len(pyramid)):
            apply_binomial_filter(pyramid[level - 1, axis], 1 << (level - 1), pyramid[level, axis])


@compile_kernel
def _compute_signals(
    curves: np.ndarray, pyramid: np.ndarray, work: np.ndarray, out: np.ndarray, lengths: np.ndarray
) -> None:
    for row in range(len(curves)):
        signals = out[row]
        fill_pyramid(curves[row], pyramid)
        for index in range(len(_TURNING_STEPS)):
            steps = 1 << index
            _compute_turning(pyramid[max(index - 1, 0)], steps, work[0])
            for point in range(0, POINTS, LANES):
                store(signals[index], point, _load_cyclic(work[0], point))
            if 1 <= index <= len(_ROUGHNESS_STEPS):
                _compute_roughness(work, steps, signals[_ROUGHNESS + index - 1])
            if index == len(_ROUGHNESS_STEPS):
                for point in range(0, POINTS, LANES):
                    store_twice(work[1], point, _load_cyclic(work[0], point) * _load_cyclic(work[0], point))
                _compute_local_rms(work, signals[_BENDING])
        _compute_nonlocal_signals(pyramid[2], signals)
        _compute_radii(pyramid[0], signals)
        for level in range(LEVELS):
            lengths[row, level] = _compute_chord_lengths(pyramid[level], 1, POINTS / 2, work[0])
        _compute_chord_lengths(pyramid[0], POINTS // 8, 4 / lengths[row, 0], signals[_STRAIGHTNESS])
        _compute_chord_lengths(pyramid[0], POINTS // 4, 0.5, signals[_OPPOSITE])
