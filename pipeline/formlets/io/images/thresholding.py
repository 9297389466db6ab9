"""Segment a scan or photograph with a uniform background.

The background is fitted as a smooth surface per channel, which removes gradual changes in illumination. A
pixel's contrast is its maximum deviation from that surface over all channels, thresholded by Otsu's method.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import ndimage

_SAMPLE_SIDE = 600
_FIT_SIDE = 96
_DEGREE = 4
_BINS = 256
_STRIP_PIXELS = 1 << 18


class NonUniformBackgroundError(Exception):
    """The image does not contain distinct objects on a uniform background."""


class NoObjectsError(Exception):
    """The image contains only background."""


class _Background(NamedTuple):
    """Legendre coefficients (channels, y terms, x terms), and an optional brightness to normalise to."""

    coefficients: np.ndarray
    brightness: float | None

    def compute_contrast(
        self, pixels: np.ndarray, y: np.ndarray, x: np.ndarray, foreground: str | None
    ) -> np.ndarray:
        """Return the contrast of `pixels` (rows, columns, channels) at coordinates `y`, `x` in [-1, 1]."""
        along_y, along_x = (legvander(axis, _DEGREE).astype(np.float32) for axis in (y, x))
        surfaces = along_y @ self.coefficients @ along_x.T
        differences = np.moveaxis(pixels, 2, 0) - surfaces
        apply_polarity = {"light": np.positive, "dark": np.negative, None: np.abs}[foreground]
        contrast = apply_polarity(differences).max(axis=0)
        if self.brightness:
            contrast /= np.clip(surfaces.mean(axis=0) / self.brightness, 0.25, 4)
        return np.maximum(contrast, 0)


def compute_level_set(image: np.ndarray, foreground: str | None) -> np.ndarray:
    """Return each pixel's contrast minus the threshold. `image` is greyscale or has its channels last."""
    image = image.reshape(*image.shape[:2], -1)
    y, x = (np.linspace(-1, 1, size) for size in image.shape[:2])
    step = -(-max(image.shape[:2]) // _SAMPLE_SIDE)
    sample = _subsample_with_box_filter(image, step)
    coefficients, noise, brightness = _fit_background(sample, y[::step], x[::step])
    # Try both models: illumination is multiplicative, whereas glare and fluorescence are additive.
    backgrounds = [_Background(coefficients, None), _Background(coefficients, max(brightness, 0))]
    contrasts = [model.compute_contrast(sample, y[::step], x[::step], foreground) for model in backgrounds]
    splits = [_compute_otsu_threshold(contrast, noise) for contrast in contrasts]
    best = int(splits[1][1] > splits[0][1])
    threshold = splits[best][0]
    faint_threshold = _find_faint_object_threshold(contrasts[best], threshold, noise)
    _require_separable_objects(contrasts[best], faint_threshold or threshold, noise)
    threshold = _move_threshold_to_valley(contrasts[best], threshold)

    level_set = np.empty(image.shape[:2], np.float32)
    strip = _STRIP_PIXELS // len(x) + 1
    for rows in (slice(start, start + strip) for start in range(0, len(y), strip)):
        pixels = image[rows].astype(np.float32)
        level_set[rows] = backgrounds[best].compute_contrast(pixels, y[rows], x, foreground)
    # The noise of single pixels is about three times that of the sample.
    if 3 * noise > threshold / 4:
        level_set = ndimage.gaussian_filter(level_set, 1)
    if faint_threshold:
        return _apply_two_thresholds(level_set, threshold, faint_threshold)
    return level_set - threshold


def _subsample_with_box_filter(image: np.ndarray, step: int) -> np.ndarray:
    """Return the mean of the 3 × 3 neighbourhood of every `step`-th pixel."""
    rows, columns = (
        [(np.arange(0, n, step) + shift).clip(0, n - 1) for shift in (-1, 0, 1)] for n in image.shape[:2]
    )
    strips = sum(image[indices].astype(np.float32) for indices in rows)
    return sum(strips[:, indices] for indices in columns) / np.float32(9)  # type: ignore[index,return-value]


def _fit_background(sample: np.ndarray, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the coefficients, the noise and the mean brightness.

    The fit starts at the image border, then iteratively adds inliers and raises the polynomial degree.
    """
    step = -(-max(sample.shape[:2]) // _FIT_SIDE)
    values = sample[::step, ::step].reshape(-1, sample.shape[2]).astype(float)
    terms = np.kron(legvander(y[::step], _DEGREE), legvander(x[::step], _DEGREE))
    degrees = np.add.outer(np.arange(_DEGREE + 1), np.arange(_DEGREE + 1)).ravel()
    centre_distance = np.maximum.outer(np.abs(y[::step]), np.abs(x[::step])).ravel()
    is_margin = centre_distance >= np.quantile(centre_distance, 0.7)
    span = float(np.ptp(sample, axis=(0, 1)).max())
    is_border = centre_distance >= np.quantile(centre_distance, 0.88)
    is_background = is_border
    distances = np.abs(values - np.median(values[is_background], axis=0)).max(axis=1)
    coefficients = np.zeros((len(degrees), values.shape[1]))
    edge_stages = [(1, is_border), *[(2, is_border)] * 2, *[(2, is_margin)] * 2]
    stages = [*edge_stages, *[(2, True)] * 3, *[(4, True)] * 4]
    for degree, is_considered in stages:
        tolerance = max(3 * np.median(distances[is_background]), 0.03 * span)
        is_background = (distances <= tolerance) & is_considered
        design = terms[is_background][:, degrees <= degree]
        # The ridge penalty prevents the surface from oscillating under a large object.
        ridge = np.diag(1e-5 * len(design) * degrees[degrees <= degree] ** 2)
        moments = design.T @ values[is_background]
        coefficients[degrees <= degree] = np.linalg.solve(design.T @ design + ridge, moments)
        distances = np.abs(values - terms @ coefficients).max(axis=1)
    noise = max(1.5 * float(np.median(distances[is_background])), span / 1000)
    by_channel = coefficients.T.reshape(-1, _DEGREE + 1, _DEGREE + 1).astype(np.float32)
    return by_channel, noise, float(values[is_background].mean())


def _compute_otsu_threshold(contrast: np.ndarray, noise: float) -> tuple[float, float]:
    """Return Otsu's threshold and the ratio of between-class variance to total variance."""
    values = np.where(contrast > 4 * noise, contrast, 0)
    if not values.size or values.min() == values.max():
        return np.inf, 0
    counts, edges = np.histogram(values, _BINS)
    probabilities = counts / values.size
    deviations = edges[1:] - probabilities @ edges[1:]
    below = np.cumsum(probabilities)[:-1]
    between = np.cumsum(probabilities * deviations)[:-1] ** 2 / (below * (1 - below))
    # Well-separated classes give a range of tied thresholds; use its mean.
    best = np.flatnonzero(between >= between.max() * (1 - 1e-9))
    return float(edges[1:][best].mean()), float(between.max() / (probabilities @ deviations**2))


def _require_separable_objects(contrast: np.ndarray, threshold: float, noise: float) -> None:
    is_object = contrast > threshold
    if not is_object.any() or contrast[is_object].mean() < 8 * noise:
        raise NoObjectsError if np.mean(contrast > 4 * noise) < 0.001 else NonUniformBackgroundError
    # The scanner's frame often appears at the border, and objects may lie just inside it, so test both.
    inset = is_object[tuple(slice(side // 33, side - side // 33) for side in contrast.shape)]
    borders = (np.r_[part[0], part[-1], part[:, 0], part[:, -1]] for part in (is_object, inset))
    border_fraction = min(border.mean() for border in borders)
    background = contrast[~ndimage.binary_dilation(is_object, iterations=4)]
    is_cluttered = np.count_nonzero(background > threshold / 2) >= 0.015 * len(background)
    is_near_threshold = ndimage.binary_erosion(np.abs(contrast - threshold) < threshold / 4)
    if is_cluttered or border_fraction > 0.3 or is_near_threshold.sum() > 0.25 * is_object.sum():
        raise NonUniformBackgroundError


def _move_threshold_to_valley(contrast: np.ndarray, threshold: float) -> float:
    """Return a lower threshold if the contrast histogram has a clear minimum there.

    Otsu's threshold erodes objects whose contrast decreases towards their boundary.
    """
    levels = threshold * np.linspace(1, 0.4, 13)
    ordered = np.sort(contrast[(contrast > 0.3 * threshold) & (contrast < 1.1 * threshold)])
    radius = threshold / 10
    counts = np.searchsorted(ordered, levels + radius) - np.searchsorted(ordered, levels - radius)
    return float(levels[counts.argmin()]) if counts[0] > 1.4 * counts.min() + 20 else threshold


def _find_faint_object_threshold(contrast: np.ndarray, threshold: float, noise: float) -> float | None:
    """Return a threshold for a class of faint objects that Otsu's method assigns to background, or None."""
    background = contrast[~ndimage.binary_dilation(contrast > threshold, iterations=3)]
    faint = background[background > _compute_otsu_threshold(background, noise)[0]]
    if len(faint) <= 0.01 * np.count_nonzero(contrast > threshold):
        return None
    level = float(np.median(faint))
    if level < max(12 * noise, threshold / 4):
        return None
    # Reject shadows: they fade gradually, so they have as many pixels at half contrast as at full contrast.
    at_half, at_level = (np.count_nonzero(np.abs(background - c) < level / 6) for c in (level / 2, level))
    return level / 2 if at_half < at_level / 4 else None


def _apply_two_thresholds(contrast: np.ndarray, threshold: float, faint_threshold: float) -> np.ndarray:
    """Return each pixel's contrast minus the threshold of its object.

    An object uses `faint_threshold` if less than 30% of its pixels exceed `threshold`.
    """
    objects, count = ndimage.label(contrast > faint_threshold, np.ones((3, 3)))
    strong = np.bincount(objects[contrast > threshold], minlength=count + 1)
    is_faint = strong < 0.3 * np.bincount(objects.ravel())
    is_faint[0] = False
    is_near_faint = ndimage.maximum_filter(is_faint[objects], 3)
    return contrast - np.where(is_near_faint, faint_threshold, threshold).astype(np.float32)
