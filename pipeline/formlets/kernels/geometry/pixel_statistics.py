"""Pixel-neighbourhood statistics that distinguish label images from anti-aliased and greyscale images."""

from typing import NamedTuple

import numpy as np

from formlets.kernels.jit import compile_inline, compile_kernel

_MAX_SAMPLED_PIXELS = 1 << 18
_HASH_SIZE = 1 << 17


class Texture(NamedTuple):
    """Counts over the pixels that differ from the one above or to the left, and have neither extreme value.

    Attributes
    ----------
    pixels : int
        Number of such pixels. Counting stops soon after `_MAX_SAMPLED_PIXELS`.
    values : int
        Number of distinct values among them.
    starts : int
        Pixels with no equal neighbour earlier in scan order. A constant region has one, or a few.
    ramps : int
        Pixels between a darker and a lighter neighbour, as on an anti-aliased edge.
    unit_steps : int
        Pixels that differ by 1 from a neighbour, as in a smooth illumination gradient.
    """

    pixels: int
    values: int
    starts: int
    ramps: int
    unit_steps: int


def measure_texture(image: np.ndarray, low: int, high: int) -> Texture:
    """Return the `Texture` of an image from `as_kernel_image`, with values from `low` to `high`."""
    counts = np.zeros(len(Texture._fields), np.int64)
    _count_texture_pixels(image, low, high, np.zeros(_HASH_SIZE, np.uint8), counts)
    return Texture(*counts.tolist())


@compile_inline
def _get_pixel(image: np.ndarray, row: int, column: int, fill_value: int) -> int:
    is_inside = 0 <= row < image.shape[0] and 0 <= column < image.shape[1]
    return np.int64(image[row, column]) if is_inside else fill_value  # type: ignore[return-value]


@compile_kernel
def _count_texture_pixels(
    image: np.ndarray, low: int, high: int, is_seen: np.ndarray, counts: np.ndarray
) -> None:
    for row in range(image.shape[0]):
        pixels = image[row]
        pixels_above = image[max(row - 1, 0)]
        for column in range(image.shape[1]):
            pixel = pixels[column]
            if pixel == low or (row and column and pixel == pixels_above[column] == pixels[column - 1]):
                continue
            value = np.int64(pixel)
            if value == high:
                continue
            left = _get_pixel(image, row, column - 1, low)
            right = _get_pixel(image, row, column + 1, low)
            above = _get_pixel(image, row - 1, column, low)
            below = _get_pixel(image, row + 1, column, low)
            above_left = _get_pixel(image, row - 1, column - 1, low)
            above_right = _get_pixel(image, row - 1, column + 1, low)
            is_joined = value in (left, above, above_left, above_right)
            slot = (value ^ value >> 17) % _HASH_SIZE
            counts[0] += 1
            counts[1] += 1 - is_seen[slot]
            counts[2] += not is_joined
            counts[3] += min(left, right) < value < max(left, right) or min(above, below) < value < max(
                above, below
            )
            counts[4] += abs(value - left) == 1 or abs(value - above) == 1
            is_seen[slot] = 1
        if counts[0] > _MAX_SAMPLED_PIXELS:
            return
