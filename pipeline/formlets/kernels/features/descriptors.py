"""Per-point descriptors for the elastic distance: local signals, and the outline relative to each point."""

import cmath
import math

import numpy as np

from formlets.kernels.features.sampling import POINTS, sample_standard_curves
from formlets.kernels.features.signals import SIGNALS, apply_binomial_filter, fill_pyramid, store_twice
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_inline, compile_kernel
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES, fill_like, load, reduce_sum, sqrt, store

DESCRIPTOR_POINTS = 64
"""Number of equally spaced points that have a descriptor."""
_STRIDE = POINTS // DESCRIPTOR_POINTS
_SEGMENT_EDGES = (1, 2, 6, 12, 21, 33)
"""Index offsets, ahead of and behind a point, that divide the rest of the outline into segments."""
_SEGMENT_COUNT = len(_SEGMENT_EDGES) - 1
_DISTANCE_SEGMENTS = (2, 4)
"""Segments whose distance from the point is a term, in addition to their height above its tangent."""
_CONTEXT_TERMS = _SEGMENT_COUNT + len(_DISTANCE_SEGMENTS)
_LOCAL = {"turning16": 0.3, "thickness": 2.0, "clearance": 1.5, "roughness4": 1.5, "roughness8": 1.5}
"""The local signals in a descriptor, and their weights."""
_LOCAL_ROWS = [SIGNALS.index(name) for name in _LOCAL]
_LOCAL_WEIGHTS = np.array([*_LOCAL.values()], np.float32)

ODD_TERMS = _CONTEXT_TERMS
"""Number of leading terms that change sign under reflection. The other terms are invariant."""
PLAIN_TERMS = 2 * _CONTEXT_TERMS + len(_LOCAL)
"""Number of terms for the original outline. The remaining terms describe its morphological closing."""
TERMS = PLAIN_TERMS + 2 * _CONTEXT_TERMS
_RADIUS = 0.15
"""The ball's radius, relative to the square root of the outline's area."""
_CLOSING_STRIDE = 2
_CLOSING_POINTS = POINTS // _CLOSING_STRIDE


def describe_points(curves: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """Return float32 descriptors of shape (curves, `TERMS`, `DESCRIPTOR_POINTS`) for standard curves."""
    local = np.empty((len(curves), len(_LOCAL), DESCRIPTOR_POINTS), np.float32)
    _fill_local_terms(np.take(signals, _LOCAL_ROWS, axis=1), allocate_zeros(2, 2 * POINTS), local)
    closed_curves = sample_standard_curves(close_cracks(curves))
    return np.hstack([_compute_context(curves), local, _compute_context(closed_curves)])


def _compute_context(curves: np.ndarray) -> np.ndarray:
    context = np.empty((len(curves), 2 * _CONTEXT_TERMS, DESCRIPTOR_POINTS), np.float32)
    pyramid = allocate_zeros(4, 2, 2 * POINTS)
    samples = allocate_zeros(2, 2 * DESCRIPTOR_POINTS)
    _fill_context(curves, pyramid, samples, allocate_zeros(2, _CONTEXT_TERMS, DESCRIPTOR_POINTS), context)
    return context


@compile_kernel
def _fill_local_terms(signals: np.ndarray, work: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for index in range(signals.shape[1]):
            for point in range(0, POINTS, LANES):
                store_twice(work[0], point, load(signals[row, index], point, LANES))
            apply_binomial_filter(work[0], 2, work[1])
            apply_binomial_filter(work[1], 3, work[0])
            for sample in range(DESCRIPTOR_POINTS):
                out[row, index, sample] = _LOCAL_WEIGHTS[index] * work[0, _STRIDE * sample]


@compile_kernel
def _fill_context(
    curves: np.ndarray, pyramid: np.ndarray, samples: np.ndarray, context: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out`. The scratch array `context` holds the segments ahead of each point, then those behind."""
    for row in range(len(curves)):
        fill_pyramid(curves[row], pyramid)
        for axis in range(2):
            for sample in range(2 * DESCRIPTOR_POINTS):
                samples[axis, sample] = pyramid[-1, axis, _STRIDE * sample]
        x = load(samples[0], 0, DESCRIPTOR_POINTS)
        y = load(samples[1], 0, DESCRIPTOR_POINTS)
        last = DESCRIPTOR_POINTS - 1
        u = load(samples[0], 1, DESCRIPTOR_POINTS) - load(samples[0], last, DESCRIPTOR_POINTS)
        v = load(samples[1], 1, DESCRIPTOR_POINTS) - load(samples[1], last, DESCRIPTOR_POINTS)
        inverse = 1 / sqrt(u * u + v * v + 1e-12)
        for side in range(2):
            for segment in range(_SEGMENT_COUNT):
                heights = distances = fill_like(x, 0.0)
                for steps in range(_SEGMENT_EDGES[segment], _SEGMENT_EDGES[segment + 1]):
                    other = DESCRIPTOR_POINTS - steps if side else steps
                    dx = load(samples[0], other, DESCRIPTOR_POINTS) - x
                    dy = load(samples[1], other, DESCRIPTOR_POINTS) - y
                    heights = heights + (u * dy - v * dx)
                    distances = distances + sqrt(dx * dx + dy * dy)
                store(context[side, segment], 0, heights * inverse)
                for index in range(len(_DISTANCE_SEGMENTS)):
                    if segment == _DISTANCE_SEGMENTS[index]:
                        store(context[side, _SEGMENT_COUNT + index], 0, distances)
        # Normalising each term separately makes the descriptor robust to anisotropic scaling.
        for term in range(_CONTEXT_TERMS):
            ahead = load(context[0, term], 0, DESCRIPTOR_POINTS)
            behind = load(context[1, term], 0, DESCRIPTOR_POINTS)
            scale = 0.5 / np.sqrt(reduce_sum(ahead * ahead + behind * behind) / DESCRIPTOR_POINTS + 1e-12)
            store(out[row, term], 0, (ahead - behind) * scale)
            store(out[row, ODD_TERMS + term], 0, (ahead + behind) * scale)


def close_cracks(curves: np.ndarray) -> Rings:
    """Return the outer boundary of the morphological closing of each standard curve."""
    rings = np.empty((len(curves), _CLOSING_POINTS), complex)
    _compute_closing(curves, np.empty(_CLOSING_POINTS + 1, complex), rings)
    return Rings.from_stack(rings.view(float).reshape(len(curves), _CLOSING_POINTS, 2))


@compile_inline
def _compute_squared_norm(z: complex) -> float:
    return z.real * z.real + z.imag * z.imag


@compile_inline
def _find_next_contact(z: np.ndarray, point: int, offset: complex, radius: float) -> tuple[int, complex]:
    """Pivot the ball about `point`. Return the next point that it touches, and its new centre `offset`."""
    min_order = np.inf
    contact = point + 1
    contact_offset = offset
    for other in range(point + 1, len(z)):
        chord = z[other] - z[point]
        squared_length = _compute_squared_norm(chord)
        if 0 < squared_length <= 4 * radius * radius:
            candidate = chord * complex(0.5, -math.sqrt(max(radius * radius / squared_length - 0.25, 0.0)))
            # The small rotation stops rounding error from turning an angle of 0 into 2π.
            turn = candidate * offset.conjugate() * complex(1, 1e-6)
            # A monotonic function of the angle on [0, 2π).
            order = 3 * radius * radius + turn.real if turn.imag < 0 else radius * radius - turn.real
            if order < min_order:
                min_order = order
                contact = other
                contact_offset = candidate
    return contact, contact_offset


@compile_kernel
def _compute_closing(curves: np.ndarray, z: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(curves)):
        for point in range(_CLOSING_POINTS + 1):
            source = _CLOSING_STRIDE * point % POINTS
            z[point] = complex(curves[row, 0, source], curves[row, 1, source])
        area = 0.0
        max_squared_step = 0.0
        for point in range(_CLOSING_POINTS):
            area += (z[point].conjugate() * z[point + 1]).imag / 2
            max_squared_step = max(max_squared_step, _compute_squared_norm(z[point + 1] - z[point]))
        # A smaller ball could pass between adjacent points. The first point is the farthest from the
        # centre, so the ball can start there.
        radius = math.sqrt(max(_RADIUS**2 * area, max_squared_step))
        offset = complex(radius, 0)
        point = 0
        while point < _CLOSING_POINTS:
            contact, offset = _find_next_contact(z, point, offset, radius)
            centre = z[point] + offset
            out[row, point] = z[point]
            if contact > point + 1:
                # The skipped points are placed on the ball's circumference.
                angle = cmath.phase((centre - z[contact]) * offset.conjugate())
                step = cmath.rect(1.0, angle / (contact - point))
                for skipped in range(point + 1, contact):
                    offset *= step
                    out[row, skipped] = centre - offset
            offset = centre - z[contact]
            point = contact
