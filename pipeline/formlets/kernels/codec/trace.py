"""Evaluate codes' continuous curves in float64, and sample them to a tolerance. NaN rows end a code."""

import math

import numpy as np

from formlets.kernels.codec.basis import TAU, Basis
from formlets.kernels.codec.formlet import (
    CENTER_X,
    CENTER_Y,
    COS,
    GAIN,
    SIN,
    apply_twist,
    evaluate_embryo,
    evaluate_field,
    unpack_formlet,
)
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_kernel, compile_routine
from formlets.kernels.simd import fill_like, load, maximum, store

_LANES = 16
# Rows of a sample table: the parameter, the point, its velocity, and its squared relative speed. That is the
# point's maximum speed over all formlets of the code, each in units of that formlet's size.
_T, _X, _Y, _VX, _VY, _RELATIVE_SPEED = range(6)
_INITIAL_SAMPLES = 64
_MAX_RELATIVE_STEP = 0.25
_MIN_STEP = 2.0**-48
MAX_POINTS = 1 << 20


def trace_curves(basis: Basis, codes: np.ndarray, tolerance: np.ndarray | float) -> tuple[np.ndarray, Rings]:
    """Sample curves so that no chord deviates by more than `tolerance`, a scalar or one value per curve.

    Returns the parameter of each point, which increases within [0, 1) along a curve, and the points.
    """
    tolerances = np.full(len(codes), tolerance, float)
    counts = np.zeros(len(codes), np.int64)
    codes = np.ascontiguousarray(codes)
    capacity = 2048
    traced_count = 0
    parts = [np.empty((0, 3))]
    while traced_count < len(codes):
        tables = np.empty((3, 6, capacity + _LANES))
        out = np.empty((capacity + 512 * (len(codes) - traced_count), 3))
        added_count = _trace_curves(
            basis, codes[traced_count:], tolerances[traced_count:], tables, out, counts[traced_count:]
        )
        parts.append(out[: counts[traced_count:].sum()])
        traced_count += added_count
        capacity = capacity if added_count else 8 * capacity
        if capacity > MAX_POINTS:
            raise ValueError(f"the curve needs over {MAX_POINTS:,} points at this tolerance")
    samples = np.concatenate(parts)
    return samples[:, _T].copy(), Rings.from_counts(samples[:, _X:], counts)


def trace_curve(basis: Basis, code: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the parameters and the points (points, 2) that `trace_curves` gives for one code."""
    t, ring = trace_curves(basis, code[None], tolerance)
    return t, ring.xy


def evaluate_curves(basis: Basis, codes: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Return points (..., points, 2) of codes (..., 1 + formlets, COLUMNS) at t (..., points), in turns."""
    flat_codes = np.ascontiguousarray(codes).reshape(-1, *codes.shape[-2:])
    out = np.empty((len(flat_codes), t.shape[-1], 2))
    out[..., 0] = t
    _evaluate_curves(basis, flat_codes, np.empty((6, t.shape[-1] + _LANES)), out)
    return out.reshape(*t.shape, 2)


@compile_routine
def _evaluate_curve(basis: Basis, code: np.ndarray, table: np.ndarray, count: int) -> None:
    for i in range(count, count + _LANES):
        table[_T, i] = 0
    for i in range(0, count, _LANES):
        x, y, cos, sin = evaluate_embryo(code, load(table, (_T, i), _LANES))
        store(table, (_X, i), x)
        store(table, (_Y, i), y)
        store(table, (_VX, i), TAU * (code[0, 4] * cos - code[0, 2] * sin))
        store(table, (_VY, i), TAU * (code[0, 5] * cos - code[0, 3] * sin))
        store(table, (_RELATIVE_SPEED, i), fill_like(x, 0))
    for k in range(1, len(code)):
        if math.isnan(code[k, GAIN]):
            break
        formlet = unpack_formlet(basis, code, k)
        squared_scale = 1 / formlet[2] ** 2
        for i in range(0, count, _LANES):
            x = load(table, (_X, i), _LANES)
            y = load(table, (_Y, i), _LANES)
            vx = load(table, (_VX, i), _LANES)
            vy = load(table, (_VY, i), _LANES)
            dx, dy, g, gx, gy, _, _, _ = evaluate_field(basis, formlet, x, y)
            offset_x = x - formlet[CENTER_X]
            offset_y = y - formlet[CENTER_Y]
            twisted_x, twisted_y = apply_twist(basis, formlet[COS], formlet[SIN], vx, vy)
            relative_speed = (vx * vx + vy * vy) / maximum(
                0.25 * (offset_x * offset_x + offset_y * offset_y), squared_scale
            )
            expansion = formlet[GAIN] * g
            change = formlet[GAIN] * (gx * vx + gy * vy)
            store(table, (_X, i), x + expansion * dx)
            store(table, (_Y, i), y + expansion * dy)
            store(table, (_VX, i), vx + expansion * twisted_x + change * dx)
            store(table, (_VY, i), vy + expansion * twisted_y + change * dy)
            max_speed = maximum(relative_speed, load(table, (_RELATIVE_SPEED, i), _LANES))
            store(table, (_RELATIVE_SPEED, i), max_speed)


@compile_kernel
def _evaluate_curves(basis: Basis, codes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Evaluate the curves into `out`, whose x column holds the parameters on input."""
    count = out.shape[1]
    for curve in range(len(codes)):
        for i in range(count):
            table[_T, i] = out[curve, i, 0]
        _evaluate_curve(basis, codes[curve], table, count)
        for i in range(count):
            out[curve, i, 0] = table[_X, i]
            out[curve, i, 1] = table[_Y, i]


@compile_routine
def _count_subdivisions(table: np.ndarray, i: int, tolerance: float) -> int:
    """Return the number of pieces into which the interval from sample `i` to the next must be split."""
    step = table[_T, i + 1] - table[_T, i]
    if step < _MIN_STEP:
        return 1
    ex = table[_X, i + 1] - table[_X, i]
    ey = table[_Y, i + 1] - table[_Y, i]
    chord = ex * ex + ey * ey
    # The Hermite cubic deviates from the chord by at most a quarter of sqrt(deviation).
    deviation = 0.0
    for end in range(i, i + 2):
        vx = step * table[_VX, end]
        vy = step * table[_VY, end]
        if 0.5 * chord < vx * ex + vy * ey < 2 * chord:
            deviation = max(deviation, (vx * ey - vy * ex) ** 2 / chord)
        else:
            deviation = max(deviation, (vx - ex) ** 2 + (vy - ey) ** 2)
    # An interval that is long relative to a formlet could skip that formlet's whole support.
    speed = math.sqrt(max(table[_RELATIVE_SPEED, i], table[_RELATIVE_SPEED, i + 1]))
    stride = step * speed / _MAX_RELATIVE_STEP
    required_count = max(stride, math.sqrt(math.sqrt(deviation) / (3.5 * tolerance)))
    return min(int(1.1 * required_count) + 1, 6) if required_count > 1 else 1


@compile_routine
def _trace_curve(basis: Basis, code: np.ndarray, tolerance: float, tables: np.ndarray) -> int:
    """Write the samples to ``tables[0]`` and return their count, or 0 if they exceed its capacity."""
    samples = tables[0]
    new_samples = tables[1]
    scratch = tables[2]
    count = _INITIAL_SAMPLES + 1
    for i in range(count):
        samples[_T, i] = i / _INITIAL_SAMPLES
        scratch[0, i] = 1
    _evaluate_curve(basis, code, samples, count)
    while True:
        # scratch[0] holds each interval's number of cuts. 0 marks an interval that needs no more.
        added_count = 0
        for i in range(count - 1):
            pieces = _count_subdivisions(samples, i, tolerance) if scratch[0, i] else 1
            scratch[0, i] = pieces - 1
            if count + added_count + pieces > tables.shape[2] - _LANES:
                return 0
            for piece in range(1, pieces):
                t = samples[_T, i] + (samples[_T, i + 1] - samples[_T, i]) * piece / pieces
                new_samples[_T, added_count] = t
                added_count += 1
        if not added_count:
            return count - 1
        _evaluate_curve(basis, code, new_samples, added_count)
        old_count = count
        count = count + added_count
        for i in range(old_count - 1, -1, -1):
            cuts = int(scratch[0, i]) if i < old_count - 1 else 0
            for _ in range(cuts):
                added_count -= 1
                for row in range(6):
                    samples[row, i + added_count + 1] = new_samples[row, added_count]
                scratch[0, i + added_count + 1] = cuts
            for row in range(6):
                samples[row, i + added_count] = samples[row, i]
            scratch[0, i + added_count] = cuts


@compile_kernel
def _trace_curves(
    basis: Basis,
    codes: np.ndarray,
    tolerances: np.ndarray,
    tables: np.ndarray,
    out: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Write the curves' t, x and y consecutively to `out`. Return the number of curves that fitted."""
    first = 0
    for curve in range(len(codes)):
        count = _trace_curve(basis, codes[curve], tolerances[curve], tables)
        if not count or first + count > len(out):
            return curve
        for i in range(count):
            for row in range(3):
                out[first + i, row] = tables[0, row, i]
        counts[curve] = count
        first = first + count
    return len(codes)
