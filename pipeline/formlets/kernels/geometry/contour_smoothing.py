"""Remove staircase artefacts from contours that were traced from masks."""

import numpy as np

from formlets.kernels.geometry.rings import Rings, wrap_index
from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.linalg import as_kernel_array

_TOLERANCE = 1e-4
"""Maximum deviation of a step from a multiple of half a pixel."""
_MIN_STAIRS = 8
"""Minimum stair count of a contour along pixel edges. A drawn rectangle also has axis-aligned edges."""
_MAX_STEPS = 1 << 22
_PASSES = 8
"""Passes of the [1, 2, 1] filter, which together have a standard deviation of two steps."""


def smooth_pixel_contours(rings: Rings, pixel_sizes: np.ndarray) -> Rings:
    """Smooth the rings that follow the boundary of a mask, and return the other rings unchanged.

    `pixel_sizes` has the width and height of a pixel for each ring. A ring follows a mask if it runs midway
    between pixel centres, as in marching squares, or along pixel edges. No point moves by more than half
    a pixel, which preserves every feature that the mask resolves.
    """
    pixel_sizes = as_kernel_array(pixel_sizes, float)
    steps = np.zeros(len(rings), np.int64)
    _count_steps(rings.xy, rings.offsets, pixel_sizes, steps)
    if not steps.any():
        return rings
    counts = np.where(steps, steps, rings.counts)
    out = Rings.from_counts(np.empty((counts.sum(), 2)), counts)
    work = np.empty((3, steps.max()))
    _smooth_contours(rings.xy, rings.offsets, pixel_sizes, steps, work, out.xy, out.offsets)
    return out


@compile_inline
def _to_half_pixels(ring: np.ndarray, edge: int, axis: int, pixel_size: np.ndarray) -> float:
    return 2 * (ring[wrap_index(edge + 1, len(ring)), axis] - ring[edge, axis]) / pixel_size[axis]


@compile_inline
def _round_edge_to_half_pixels(ring: np.ndarray, edge: int, pixel_size: np.ndarray) -> tuple[int, int]:
    x = round(_to_half_pixels(ring, edge, 0, pixel_size))
    y = round(_to_half_pixels(ring, edge, 1, pixel_size))
    return x, y


@compile_inline
def _count_edge_steps(x: int, y: int) -> int:
    """Return the number of steps along the edge (x, y), which is in half pixels.

    A step crosses one pixel, or cuts one corner.
    """
    return abs(x) if x and y else (abs(x) + abs(y)) // 2


@compile_routine
def _count_ring_steps(ring: np.ndarray, pixel_size: np.ndarray) -> int:
    """Return the number of steps in a ring that follows a mask, or 0 for any other ring."""
    for edge in range(len(ring)):
        for axis in range(2):
            length = _to_half_pixels(ring, edge, axis, pixel_size)
            if not (abs(length) < _MAX_STEPS and abs(length - np.rint(length)) < _TOLERANCE):
                return 0
    steps = diagonals = cut_corners = square_corners = stairs = 0
    for edge in range(len(ring)):
        x, y = _round_edge_to_half_pixels(ring, edge, pixel_size)
        last_x, last_y = _round_edge_to_half_pixels(ring, wrap_index(edge - 1, len(ring)), pixel_size)
        next_x, next_y = _round_edge_to_half_pixels(ring, wrap_index(edge + 1, len(ring)), pixel_size)
        is_diagonal = x != 0 and y != 0
        if abs(x) != abs(y) if is_diagonal else (x + y) % 2:
            return 0
        steps += _count_edge_steps(x, y)
        diagonals += is_diagonal
        cut_corners += is_diagonal and x % 2 == 1
        square_corners += (x == 0 and next_y == 0) or (y == 0 and next_x == 0)
        is_monotonic_turn = last_x * next_x + last_y * next_y > 0 and x * next_x + y * next_y == 0
        # A staircase keeps its direction, whereas a comb pattern reverses it.
        later_x, later_y = _round_edge_to_half_pixels(ring, (edge + 2) % len(ring), pixel_size)
        stairs += abs(x) + abs(y) == 2 and is_monotonic_turn and x * later_x + y * later_y > 0
    runs_midway = cut_corners > 0 and square_corners == 0
    runs_along_sides = diagonals == 0 and stairs >= _MIN_STAIRS
    return steps if (runs_midway or runs_along_sides) and steps < _MAX_STEPS else 0


@compile_kernel
def _count_steps(xy: np.ndarray, offsets: np.ndarray, pixel_sizes: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = _count_ring_steps(xy[offsets[index] : offsets[index + 1]], pixel_sizes[index])


@compile_routine
def _blur_in_place(values: np.ndarray) -> None:
    for _ in range(_PASSES):
        first = values[0]
        previous = values[-1]
        for point in range(len(values)):
            current = values[point]
            neighbour_sum = previous + (values[point + 1] if point + 1 < len(values) else first)
            values[point] = neighbour_sum / 4 + current / 2
            previous = current


@compile_kernel
def _smooth_contours(
    xy: np.ndarray,
    offsets: np.ndarray,
    pixel_sizes: np.ndarray,
    steps: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
) -> None:
    for index in range(len(steps)):
        ring = xy[offsets[index] : offsets[index + 1]]
        smoothed = out[out_offsets[index] : out_offsets[index + 1]]
        for axis in range(2):
            if not steps[index]:
                for point in range(len(ring)):
                    smoothed[point, axis] = ring[point, axis]
                continue
            midpoints = work[0, : steps[index]]
            blurred_once = work[1, : steps[index]]
            blurred_twice = work[2, : steps[index]]
            point = 0
            for edge in range(len(ring)):
                count = _count_edge_steps(*_round_edge_to_half_pixels(ring, edge, pixel_sizes[index]))
                length = ring[wrap_index(edge + 1, len(ring)), axis] - ring[edge, axis]
                for step in range(count):
                    midpoints[point] = ring[edge, axis] + length * (step + 0.5) / count
                    blurred_once[point] = midpoints[point]
                    point += 1
            _blur_in_place(blurred_once)
            for point in range(len(blurred_once)):
                blurred_twice[point] = blurred_once[point]
            _blur_in_place(blurred_twice)
            # Blurring shrinks a ring. The effect of a second blur estimates the correction (twicing).
            limit = pixel_sizes[index, axis] / 2
            for point in range(len(blurred_once)):
                displacement = 2 * blurred_once[point] - blurred_twice[point] - midpoints[point]
                smoothed[point, axis] = midpoints[point] + min(max(displacement, -limit), limit)
