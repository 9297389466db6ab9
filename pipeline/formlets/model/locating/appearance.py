"""Appearance model of image profiles normal to a boundary, either generic or learned from examples."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from formlets.model.locating.deformable import Boundary
from formlets.model.locating.image_pyramid import ImagePyramid, Window


class SearchLevel(NamedTuple):
    """One level of the coarse-to-fine search. Lengths are in radii of the shape.

    Attributes
    ----------
    pixels : float
        Pixels per radius.
    step : float
        The distance between two samples across the boundary.
    tolerance : float
        The expected distance between the model's boundary and the true one.
    """

    pixels: float
    step: float
    tolerance: float

    def compute_pixel_step(self, radius: float) -> float:
        """Return the sample spacing in pixels. Spacings far below 1 would miss the edge of a small object."""
        return max(self.step * radius, _MIN_STEP_PIXELS)


LEVELS = (SearchLevel(16, 0.05, 0.09), SearchLevel(32, 0.025, 0.045), SearchLevel(64, 0.0125, 0.025))
_MIN_STEP_PIXELS = 0.7
MAX_OFFSET = 7
"""The boundary search extends this many steps to either side of a point."""
_TAPS = 4
"""A filter spans this many steps to either side."""
_SAMPLES = np.arange(-MAX_OFFSET - _TAPS, MAX_OFFSET + _TAPS + 1)
_REGION, _EDGE, _BRIGHTNESS, _LEARNED_COLOUR = range(4)
_CHANNELS = 4
_EDGE_WEIGHT = 0.25
_SHRINKAGE_EXAMPLES = 30
"""Each point's filter is shrunk towards the pooled filter with the weight of this many examples."""
_TYPICAL_RESPONSE = 0.7
_BINS = {1: (32,), 2: (20, 20), 3: (14, 12, 12)}
_MIN_INTERIOR_FRACTION = 0.3


def _compute_colour_bins(pixels: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return each pixel's colour histogram bin, and the shape of the histogram."""
    shape = _BINS[pixels.shape[2]]
    indices = np.moveaxis((pixels * np.array(shape, np.float32)).astype(np.intp), 2, 0)
    return np.ravel_multi_index(tuple(indices), shape, mode="clip"), shape


def _compute_bin_evidence(inside_counts: np.ndarray, outside_counts: np.ndarray) -> np.ndarray:
    """Return each bin's evidence, from 1 (colour only inside the object) to −1 (only outside)."""
    inside, outside = (
        ndimage.gaussian_filter(counts / (counts.sum() or 1), 0.7, mode="constant", truncate=3).ravel()
        for counts in (inside_counts, outside_counts)
    )
    return np.asarray((inside - outside) / (inside + outside + 1e-4), np.float32)


class ProfileSampler:
    """A window, with the images from which profiles across a boundary are sampled."""

    def __init__(self, window: Window, colour_evidence: np.ndarray | None) -> None:
        self.window = window
        self._bins, self._histogram_shape = _compute_colour_bins(window.pixels)
        self._learned_evidence = None
        if colour_evidence is not None and len(colour_evidence) == np.prod(self._histogram_shape):
            self._learned_evidence = colour_evidence[self._bins]
        self._bands = np.ascontiguousarray(np.moveaxis(window.pixels, 2, 0))
        self.region = np.zeros(self._bins.shape, np.float32)
        self.contrast = 0.0

    def count_colours(self, boundary: Boundary) -> np.ndarray:
        """Return the histograms of the pixels inside `boundary` and outside it."""
        mask = self.window.rasterise(boundary)
        # Exclude edge pixels, whose mixed colours would weigh more inside and bias the boundary outwards.
        is_edge = np.zeros_like(mask)
        for edges, values in ((is_edge, mask), (is_edge.T, mask.T)):
            changes = values[1:] != values[:-1]
            edges[1:] |= changes
            edges[:-1] |= changes
        is_thin = np.count_nonzero(mask & ~is_edge) < _MIN_INTERIOR_FRACTION * np.count_nonzero(mask)
        size = math.prod(self._histogram_shape)
        counted = (self._bins + size * ~mask)[~is_edge | is_thin]
        return np.bincount(counted, minlength=2 * size).reshape(2, *self._histogram_shape)

    def learn_colours(self, boundary: Boundary) -> None:
        """Set `region` to each pixel's colour evidence, and `contrast` to half its inside-outside gap."""
        counts = self.count_colours(boundary)
        evidence = _compute_bin_evidence(*counts)
        counts = counts.reshape(2, -1)
        inside, outside = counts @ evidence / np.maximum(counts.sum(axis=1), 1)
        self.contrast = float(inside - outside) / 2
        self.region = evidence[self._bins]

    def sample_profiles(self, boundary: Boundary, step: float) -> np.ndarray:
        """Return profiles (points, channels, samples) from inside to outside. NaN outside the image."""
        points = boundary.points[:, None] + boundary.normals[:, None] * (step * _SAMPLES)
        profiles = np.zeros((len(points), _CHANNELS, len(_SAMPLES)), np.float32)
        profiles[:, _REGION] = self.window.sample(self.region, points) / (self.contrast + 0.2)
        colours = np.array([self.window.sample(band, points) for band in self._bands])
        slopes = np.nan_to_num(np.sqrt((np.gradient(colours, axis=2) ** 2).sum(axis=0)))
        profiles[:, _EDGE] = slopes / (slopes + 2 * slopes.mean() + 1e-6)
        profiles[:, _BRIGHTNESS] = colours[0] - self._bands[0].mean()
        if self._learned_evidence is not None:
            profiles[:, _LEARNED_COLOUR] = self.window.sample(self._learned_evidence, points)
        return profiles


def _extract_patches(profiles: np.ndarray) -> np.ndarray:
    """Return the filter input at each offset, as (points, offsets, features)."""
    patches = sliding_window_view(np.nan_to_num(profiles), 2 * _TAPS + 1, axis=2).swapaxes(1, 2)
    return np.concatenate([patches.reshape(*patches.shape[:2], -1), np.ones((*patches.shape[:2], 1))], axis=2)


def _build_step_filter() -> np.ndarray:
    """Return the filter that gives about 1 at a clean boundary, and 0 within a region."""
    taps = np.arange(-_TAPS, _TAPS + 1)
    step = -np.sign(taps) * (_TAPS + 1 - np.abs(taps))
    filters = np.zeros((_CHANNELS, len(taps)))
    filters[_REGION] = step / np.abs(step).sum()
    filters[_EDGE] = _EDGE_WEIGHT * ((taps == 0) - 1 / len(taps))
    return np.append(filters, 0)


@dataclass(frozen=True)
class Appearance:
    """A filter for each level, or one for each level and point; and the evidence of each colour, if known."""

    filters: tuple[np.ndarray, ...] = (_build_step_filter()[None],) * len(LEVELS)
    colour_evidence: np.ndarray | None = None

    def build_sampler(
        self, image: ImagePyramid, boundary: Boundary, radius: float, level: int
    ) -> ProfileSampler:
        window = image.extract_window(boundary.points, radius, LEVELS[level].pixels)
        sampler = ProfileSampler(window, self.colour_evidence)
        sampler.learn_colours(boundary)
        return sampler

    def build_evidence_images(self, image: ImagePyramid) -> list[ImagePyramid]:
        """Return a list with the image of per-pixel colour evidence, or an empty list if none applies."""
        if self.colour_evidence is None:
            return []
        bins, shape = _compute_colour_bins(image.resize(1))
        if np.prod(shape) != len(self.colour_evidence):
            return []
        return [ImagePyramid(self.colour_evidence[bins][..., None])]

    def compute_responses(self, profiles: np.ndarray, level: int) -> np.ndarray:
        """Return the boundary filter's response at each offset from each point, in about [0, 1]."""
        responses = (_extract_patches(profiles) @ self.filters[level][..., None])[..., 0]
        return np.where(np.isnan(profiles[:, _REGION, _TAPS:-_TAPS]), 0, responses)


class TrainingExample(NamedTuple):
    """A training image's window at each level, the true boundary, and the model's initial estimate of it."""

    windows: list[Window]
    boundary: Boundary
    initial_boundary: Boundary
    radius: float


def learn_appearance(examples: Iterable[TrainingExample], has_fixed_points: bool) -> Appearance:
    """Learn the objects' colours, and the filters that best separate boundaries from nearby offsets."""
    examples = list(examples)
    histograms = [ProfileSampler(e.windows[1], None).count_colours(e.boundary) for e in examples]
    # Ignore histograms of another shape, such as those of a few greyscale images among colour ones.
    [(modal_shape, _)] = Counter(histogram.shape for histogram in histograms).most_common(1)
    histograms = [h / h.sum() if h.shape == modal_shape else np.zeros(modal_shape) for h in histograms]
    total = np.sum(histograms, axis=0)
    patches: list[list[np.ndarray]] = [[] for _ in LEVELS]
    for example, histogram in zip(examples, histograms, strict=True):
        # Mimic a search: the colours come from the other images and from an approximate boundary.
        colour_evidence = _compute_bin_evidence(*np.maximum(total - histogram, 0))
        for level, window, level_patches in zip(LEVELS, example.windows, patches, strict=True):
            sampler = ProfileSampler(window, colour_evidence)
            sampler.learn_colours(example.initial_boundary)
            profiles = sampler.sample_profiles(example.boundary, level.compute_pixel_step(example.radius))
            level_patches.append(_extract_patches(profiles))
    stacks = (np.array(arrays) if has_fixed_points else np.concatenate(arrays)[:, None] for arrays in patches)
    return Appearance(tuple(map(_fit_filters, stacks)), _compute_bin_evidence(*total))


def _fit_filters(patches: np.ndarray) -> np.ndarray:
    """Fit a filter for each point by least squares, from patches of (examples, points, offsets, features)."""
    target = np.exp(-0.5 * np.arange(-MAX_OFFSET, MAX_OFFSET + 1) ** 2)
    by_point = patches.swapaxes(0, 1).reshape(patches.shape[1], -1, patches.shape[3])
    products = by_point.mT @ by_point / by_point.shape[1]
    correlations = np.tile(target, len(patches)) @ by_point / by_point.shape[1]
    ridge = 1e-3 * np.eye(patches.shape[3])
    # Neighbouring points have similar profiles, so their statistics are pooled.
    local_products, local_correlations = (
        ndimage.gaussian_filter1d(sums, len(sums) / 64, 0, mode="wrap") for sums in (products, correlations)
    )
    weight = _SHRINKAGE_EXAMPLES / len(patches)
    filters = np.linalg.solve(
        local_products + weight * products.mean(axis=0) + ridge,
        (local_correlations + weight * correlations.mean(axis=0))[..., None],
    )[..., 0]
    responses = (patches @ filters[..., None])[..., 0]
    baseline = np.median(responses)
    filters[:, -1] -= baseline
    return np.asarray(filters * _TYPICAL_RESPONSE / max(responses[..., MAX_OFFSET].mean() - baseline, 1e-3))
