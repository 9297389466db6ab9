"""Image pyramids, and windows of them around a shape."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from formlets.kernels.geometry.contours import rasterise_rings
from formlets.kernels.geometry.rings import as_xy
from formlets.model.locating.deformable import Boundary

_SMOOTHING = 0.7
_WINDOW_MARGIN = 0.6
"""A window extends this many radii beyond a shape."""
_SAMPLE_PIXELS = 1 << 16


class Window(NamedTuple):
    """The part of an image around a shape, at reduced resolution.

    Attributes
    ----------
    pixels : ndarray of shape (rows, columns, bands)
    corner : complex
        The window's origin, in pixels of the full image.
    step : int
        The size of one window pixel, in pixels of the full image.
    """

    pixels: np.ndarray
    corner: complex
    step: int

    def rasterise(self, boundary: Boundary) -> np.ndarray:
        rings = boundary.transform(1 / self.step, -self.corner / self.step).rings
        return rasterise_rings(rings, self.pixels.shape[:2])

    def sample(self, image: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Interpolate a window-sized `image` at `points` of the full image. NaN outside the window."""
        z = (points - self.corner) / self.step
        values = ndimage.map_coordinates(image, [z.imag - 0.5, z.real - 0.5], order=1, mode="nearest")
        values[(z.real < 0) | (z.imag < 0) | (z.real > image.shape[1]) | (z.imag > image.shape[0])] = np.nan
        return np.asarray(values)


class ImagePyramid:
    """Pyramid of an image (rows, columns, bands), reduced to at most 3 bands with values in about [0, 1]."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.height, self.width = pixels.shape[:2]
        self._levels = [_reduce_bands(pixels)]
        self._smoothed: dict[int, np.ndarray] = {}

    @property
    def is_blank(self) -> bool:
        return not np.ptp(self._levels[0], axis=(0, 1)).any()

    def _get_level(self, depth: int) -> np.ndarray:
        while len(self._levels) <= depth:
            bands = np.moveaxis(self._levels[-1], 2, 0)
            self._levels.append(np.dstack([np.asarray(Image.fromarray(band).reduce(2)) for band in bands]))
        return self._levels[depth]

    def resize(self, step: float) -> np.ndarray:
        """Return the whole image resampled to a pixel size of `step`."""
        depth = max(int(math.log2(step)), 0)
        level = self._get_level(depth)
        size = (max(round(self.width / step), 1), max(round(self.height / step), 1))
        box = (0, 0, self.width / 2**depth, self.height / 2**depth)
        bands = map(Image.fromarray, np.moveaxis(level, 2, 0))
        return np.dstack([np.asarray(band.resize(size, Image.Resampling.BOX, box)) for band in bands])

    def extract_window(self, points: np.ndarray, radius: float, pixels_per_radius: float) -> Window:
        """Return the window around `points`, at about `pixels_per_radius` or, at most, full resolution."""
        depth = max(round(math.log2(radius / pixels_per_radius)), 0)
        step = 2**depth
        if depth not in self._smoothed:
            pixels = self._get_level(depth)
            self._smoothed[depth] = ndimage.gaussian_filter(pixels, _SMOOTHING, axes=(0, 1), mode="nearest")
        level = self._smoothed[depth]
        margin = _WINDOW_MARGIN * radius
        size = np.array(level.shape[1::-1])
        xy = as_xy(points)
        low = np.clip((xy.min(axis=0) - margin) // step, 0, size - 1).astype(int)
        high = np.clip((xy.max(axis=0) + margin) // step + 1, low + 1, size).astype(int)
        return Window(level[low[1] : high[1], low[0] : high[0]], complex(*low * step), step)


def _reduce_bands(pixels: np.ndarray) -> np.ndarray:
    """Return brightness and two colour differences, or the first principal components of many bands."""
    values = pixels.astype(np.float32)
    if not (is_finite := np.isfinite(values)).all():
        values[~is_finite] = np.median(values[is_finite]) if is_finite.any() else 0
    stride = max(math.isqrt(values.shape[0] * values.shape[1] // _SAMPLE_PIXELS), 1)
    if values.shape[2] == 3 and (values[::stride, ::stride] == values[::stride, ::stride, :1]).all():
        values = values[..., :1]
    sample = values[::stride, ::stride].reshape(-1, values.shape[2])
    low, high = np.percentile(sample, [0.2, 99.8], axis=0)
    if not (high > low).any():
        low = values.min(axis=(0, 1))
        high = values.max(axis=(0, 1))
    if values.shape[2] == 3:
        # The three channels share one scale, so that a hue has the same value in every image.
        opponents = np.array([[1 / 3, 1.5, 0.75], [1 / 3, -1.5, 0.75], [1 / 3, 0, -1.5]], np.float32)
        span = np.float32(high.max() - low.min() or 1)
        offsets = np.array([0, 0.5, 0.5], np.float32)
        return np.asarray((values - np.float32(low.min())) @ (opponents / span) + offsets)
    values = (values - low.astype(np.float32)) / np.where(high > low, high - low, 1).astype(np.float32)
    if values.shape[2] < 3:
        return np.asarray(values)
    sample = values[::stride, ::stride].reshape(-1, values.shape[2])
    components = np.linalg.eigh(np.cov(sample.T))[1][:, :-4:-1].astype(np.float32)
    projected = (values - sample.mean(axis=0)) @ components
    return np.asarray(projected / (2 * np.abs(projected[::stride, ::stride]).max() or 1) + 0.5)
