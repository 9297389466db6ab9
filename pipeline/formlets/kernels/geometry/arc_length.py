"""Arc-length parametrisation of rings: interpolation, projection and start-point refinement."""

import math

import numpy as np

from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_inline, compile_kernel
from formlets.kernels.linalg import as_kernel_array


def interpolate_points(rings: Rings, t: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """Interpolate each ring at its row of `t`, or at the only row, and return complex points.

    t is in turns from the first vertex, and runs counter-clockwise once the `mirrored` rings have y negated.
    """
    t = as_kernel_array(np.atleast_2d(t), float)
    points = np.empty((len(rings), t.shape[1]), complex)
    lengths = np.empty(rings.counts.max(initial=0) + 1)
    _interpolate_points(rings.xy, rings.offsets, t, as_kernel_array(mirrored, bool), lengths, points)
    return points


def find_farthest_positions(rings: Rings, mirrored: np.ndarray) -> np.ndarray:
    """Return the parameter t of each ring's farthest vertex from the centroid of its boundary."""
    positions = np.empty(len(rings))
    lengths = np.empty(rings.counts.max(initial=0) + 1)
    _find_farthest_positions(rings.xy, rings.offsets, as_kernel_array(mirrored, bool), lengths, positions)
    return positions


def find_nearest_positions(rings: Rings, points: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """Project each row of `points` onto its ring, and return t as `interpolate_points` defines it."""
    positions = np.full(points.shape, np.nan)
    lengths = np.empty(rings.counts.max(initial=0) + 1)
    mirrored = as_kernel_array(mirrored, bool)
    points = np.array(points, complex, order="C")
    _find_nearest_positions(rings.xy, rings.offsets, points, mirrored, lengths, positions)
    return positions


@compile_inline
def _compute_edge_vector(ring: np.ndarray, edge: int) -> tuple[float, float]:
    next_vertex = edge + 1 if edge + 1 < len(ring) else 0
    return ring[next_vertex, 0] - ring[edge, 0], ring[next_vertex, 1] - ring[edge, 1]


@compile_inline
def _accumulate_arc_lengths(ring: np.ndarray, is_mirrored: bool, lengths: np.ndarray) -> float:
    """Fill `lengths` with the cumulative arc length. Return 1 if t follows the vertex order, else −1."""
    area = 0.0
    lengths[0] = 0.0
    for edge in range(len(ring)):
        dx, dy = _compute_edge_vector(ring, edge)
        lengths[edge + 1] = lengths[edge] + math.sqrt(dx * dx + dy * dy)
        area += (ring[edge, 0] - ring[0, 0]) * dy - (ring[edge, 1] - ring[0, 1]) * dx
    return 1.0 if (-area if is_mirrored else area) >= 0 else -1.0


@compile_kernel
def _interpolate_points(
    xy: np.ndarray,
    offsets: np.ndarray,
    t: np.ndarray,
    mirrored: np.ndarray,
    lengths: np.ndarray,
    out: np.ndarray,
) -> None:
    for index in range(len(out)):
        ring = xy[offsets[index] : offsets[index + 1]]
        count = len(ring)
        y_sign = -1.0 if mirrored[index] else 1.0
        direction = _accumulate_arc_lengths(ring, mirrored[index], lengths)
        row = index if len(t) > 1 else 0
        edge = 0
        for point in range(out.shape[1]):
            turns = direction * t[row, point]
            position = (turns - math.floor(turns)) * lengths[count]
            while edge > 0 and position < lengths[edge]:
                edge -= 1
            while edge + 1 < count and position >= lengths[edge + 1]:
                edge += 1
            dx, dy = _compute_edge_vector(ring, edge)
            fraction = (position - lengths[edge]) / max(lengths[edge + 1] - lengths[edge], 1e-300)
            x = ring[edge, 0] + fraction * dx
            out[index, point] = complex(x, y_sign * (ring[edge, 1] + fraction * dy))


@compile_kernel
def _find_farthest_positions(
    xy: np.ndarray, offsets: np.ndarray, mirrored: np.ndarray, lengths: np.ndarray, out: np.ndarray
) -> None:
    for index in range(len(out)):
        ring = xy[offsets[index] : offsets[index + 1]]
        direction = _accumulate_arc_lengths(ring, mirrored[index], lengths)
        centre_x = centre_y = 0.0
        for edge in range(len(ring)):
            dx, dy = _compute_edge_vector(ring, edge)
            fraction = (lengths[edge + 1] - lengths[edge]) / lengths[len(ring)]
            centre_x += fraction * (ring[edge, 0] - ring[0, 0] + dx / 2)
            centre_y += fraction * (ring[edge, 1] - ring[0, 1] + dy / 2)
        max_squared_distance = -1.0
        for vertex in range(len(ring)):
            squared_distance = (ring[vertex, 0] - ring[0, 0] - centre_x) ** 2 + (
                ring[vertex, 1] - ring[0, 1] - centre_y
            ) ** 2
            if squared_distance > max_squared_distance:
                max_squared_distance = squared_distance
                out[index] = direction * lengths[vertex] / lengths[len(ring)]


@compile_kernel
def _find_nearest_positions(
    xy: np.ndarray,
    offsets: np.ndarray,
    points: np.ndarray,
    mirrored: np.ndarray,
    lengths: np.ndarray,
    out: np.ndarray,
) -> None:
    for index in range(len(out)):
        ring = xy[offsets[index] : offsets[index + 1]]
        direction = _accumulate_arc_lengths(ring, mirrored[index], lengths)
        for column in range(out.shape[1]):
            point = points[index, column].conjugate() if mirrored[index] else points[index, column]
            min_squared_distance = np.inf
            for edge in range(len(ring)):
                dx, dy = _compute_edge_vector(ring, edge)
                x = point.real - ring[edge, 0]
                y = point.imag - ring[edge, 1]
                fraction = min(max((x * dx + y * dy) / max(dx * dx + dy * dy, 1e-300), 0.0), 1.0)
                squared_distance = (x - fraction * dx) ** 2 + (y - fraction * dy) ** 2
                if squared_distance < min_squared_distance:
                    min_squared_distance = squared_distance
                    length = lengths[edge] + fraction * (lengths[edge + 1] - lengths[edge])
                    out[index, column] = direction * length / lengths[len(ring)]


@compile_kernel
def refine_starts(
    products: np.ndarray, is_fixed: np.ndarray, starts: np.ndarray, matches: np.ndarray
) -> None:
    """Move each start to the maximum of a Fourier series by Newton's method, in place.

    Each row of `products` holds coefficients in FFT order. The modulus is maximised, or the real part in
    rows where `is_fixed` is true. `matches` receives the value of the series at the maximum.
    """
    count = products.shape[1]
    for row in range(len(products)):
        for step in range(4):
            phasor = complex(math.cos(math.tau * starts[row]), math.sin(math.tau * starts[row]))
            power = 1 + 0j
            value = products[row, 0]
            first = second = 0j  # The derivatives of the series.
            for harmonic in range(1, count // 2 + 1):
                power *= phasor
                positive_term = products[row, harmonic] * power if 2 * harmonic < count else 0j
                negative_term = products[row, count - harmonic] * power.conjugate()
                value += positive_term + negative_term
                first += harmonic * (positive_term - negative_term)
                second += harmonic * harmonic * (positive_term + negative_term)
            first *= 1j * math.tau
            second *= -(math.tau**2)
            matches[row] = value
            if step < 3:
                gradient = first.real if is_fixed[row] else (value.conjugate() * first).real
                curvature = (
                    second.real
                    if is_fixed[row]
                    else (value.conjugate() * second + first.conjugate() * first).real
                )
                starts[row] += min(max(gradient / max(-curvature, 1e-300), -0.5 / count), 0.5 / count)
