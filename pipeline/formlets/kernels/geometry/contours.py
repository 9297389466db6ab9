"""Contour tracing and rasterisation.

Pixel (row, column) covers x from column to column + 1, and y from row to row + 1.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_inline, compile_kernel
from formlets.kernels.linalg import as_kernel_array

# Minimum distance of a vertex from both pixel centres, so that no two rings of an object touch.
_MARGIN = 0.02


class Contours(NamedTuple):
    """Rings, with the label that each encloses and its signed area, which is negative for a hole."""

    rings: Rings
    labels: np.ndarray
    areas: np.ndarray


def as_kernel_image(labels: np.ndarray) -> np.ndarray:
    """Return an image in one of the three types that kernels are compiled for, if possible without a copy."""
    labels = labels.view(np.uint8) if labels.dtype == bool else labels
    dtype = np.dtype(f"u{labels.itemsize}" if labels.dtype.kind == "u" and labels.itemsize <= 2 else np.int32)
    # Numba compiles a separate specialisation for read-only arrays, and Pillow's arrays are read-only.
    view = np.ascontiguousarray(labels, dtype).view()
    view.flags.writeable = False
    return view


def count_edges(labels: np.ndarray) -> int:
    """Return an upper bound on the number of vertices in an image's contours."""
    return 2 * (_count_changes(as_kernel_image(labels)) + sum(labels.shape))


@compile_kernel
def _count_changes(labels: np.ndarray) -> int:
    count = 0
    for row in range(labels.shape[0]):
        pixels = labels[row]
        pixels_above = labels[max(row - 1, 0)]
        in_row = np.int32(pixels[0] != pixels_above[0])
        for column in range(len(pixels) - 1):
            in_row += np.int32(pixels[column + 1] != pixels[column])
            in_row += np.int32(pixels[column + 1] != pixels_above[column + 1])
        count += int(in_row)
    return count


def trace_contours(labels: np.ndarray, heights: np.ndarray | None = None) -> Contours:
    """Trace the contours of every non-zero label, with 8-connectivity.

    Each vertex lies between the centres of an inside and an outside pixel: at the midpoint, or at the zero
    crossing of `heights`, which must be positive inside.
    """
    labels = as_kernel_image(labels)
    heights = np.empty((0, 0), np.float32) if heights is None else as_kernel_array(heights, np.float32)
    capacity = count_edges(labels)
    xy = np.empty((capacity, 2))
    table = np.empty((capacity // 4 + 1, 3))
    ring_count = _trace_contours(labels, heights, np.zeros(labels.shape, np.uint8), xy, table)
    ends, ring_labels, areas = table[:ring_count].T
    offsets = np.append(0, ends).astype(np.int64)
    return Contours(Rings(xy[: offsets[-1]].copy(), offsets), ring_labels.astype(np.int64), areas.copy())


@compile_inline
def _has_label(labels: np.ndarray, row: int, column: int, label: int) -> bool:
    return 0 <= row < labels.shape[0] and 0 <= column < labels.shape[1] and labels[row, column] == label


@compile_kernel
def _trace_contours(
    labels: np.ndarray, heights: np.ndarray, seen: np.ndarray, xy: np.ndarray, table: np.ndarray
) -> int:
    """Trace each ring from a pixel's top edge, and put its end, label and area in `table`. Count them."""
    rings = points = 0
    for first_row in range(labels.shape[0]):
        pixels = labels[first_row]
        pixels_above = labels[max(first_row - 1, 0)]
        for first_column in range(len(pixels)):
            label = pixels[first_column]
            if (
                (first_row and label == pixels_above[first_column])
                or label == 0
                or seen[first_row, first_column]
            ):
                continue
            # (down, right) is the outward normal. Tracing proceeds along (right, −down).
            row = first_row
            column = first_column
            down = -1
            right = 0
            start = points
            turn = 9
            while True:
                if down == -1:
                    seen[row, column] = 1
                fraction = 0.5
                if 0 <= row + down < heights.shape[0] and 0 <= column + right < heights.shape[1]:
                    inside = heights[row, column]
                    outside = heights[row + down, column + right]
                    fraction = min(max(inside / (inside - outside), _MARGIN), 1 - _MARGIN)
                xy[points, 0] = column + 0.5 + fraction * right
                xy[points, 1] = row + 0.5 + fraction * down
                previous_turn = turn
                if _has_label(labels, row + right + down, column - down + right, label):
                    row = row + right + down
                    column = column - down + right
                    down, right = -right, down
                    turn = -1
                elif _has_label(labels, row + right, column - down, label):
                    row = row + right
                    column = column - down
                    turn = 0
                else:
                    down, right = right, -down
                    turn = 1
                # Midpoint vertices on a straight edge or a diagonal staircase are collinear, so drop them.
                if len(heights) or previous_turn != -turn:
                    points += 1
                if down == -1 and row == first_row and column == first_column:
                    break
            area = 0.0
            for a in range(start, points):
                b = a + 1 if a + 1 < points else start
                area += (xy[a, 0] - xy[b, 0]) * (xy[a, 1] + xy[b, 1] - 2 * first_row) / 2
            table[rings, 0] = points
            table[rings, 1] = label
            table[rings, 2] = area
            rings += 1
    return rings


def rasterise_rings(rings: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Return a mask of the pixels that have their centres inside an odd number of the rings."""
    packed = Rings.from_arrays(rings)
    mask = np.zeros(shape, bool)
    _rasterise_rings(packed.xy, packed.offsets, mask)
    return mask


@compile_inline
def _find_first_pixel(position: float, pixels: int) -> int:
    """Return the first pixel whose centre is at or after `position`, measured from the first centre."""
    return math.ceil(min(position, pixels)) if position > 0 else 0


@compile_kernel
def _rasterise_rings(xy: np.ndarray, offsets: np.ndarray, mask: np.ndarray) -> None:
    rows, columns = mask.shape
    for ring in range(len(offsets) - 1):
        for a in range(offsets[ring], offsets[ring + 1]):
            b = a + 1 if a + 1 < offsets[ring + 1] else offsets[ring]
            ax = xy[a, 0] - 0.5
            ay = xy[a, 1] - 0.5
            bx = xy[b, 0] - 0.5
            by = xy[b, 1] - 0.5
            for row in range(_find_first_pixel(min(ay, by), rows), _find_first_pixel(max(ay, by), rows)):
                column = _find_first_pixel(ax + (row - ay) / (by - ay) * (bx - ax), columns)
                if column < columns:
                    mask[row, column] = not mask[row, column]
    for row in range(rows):
        inside = False
        for column in range(columns):
            inside ^= mask[row, column]
            mask[row, column] = inside
