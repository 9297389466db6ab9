"""Propose initial placements of a model: anywhere in an image, or at a given outline or box."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from formlets.kernels.geometry.contours import rasterise_rings
from formlets.kernels.geometry.moments import compute_area_moments, compute_centroids_and_covariances
from formlets.kernels.geometry.rings import Rings
from formlets.model.locating.deformable import DeformableShape, Placement, select_distinct
from formlets.model.locating.image_pyramid import ImagePyramid

_TEMPLATE_RADIUS = 6.0
_SUPERSAMPLING = 4
_BACKGROUND_MARGIN = 0.45
"""A template's background extends this many radii beyond its shape."""
_SIZE_RATIO = 1.2
_PEAKS_PER_SIZE = 150
_MIN_POSE_DISTANCE = 0.3
_POSITIONS_PER_SIZE = 600
"""Maximum number of positions per size at which templates are tested, in order of local contrast."""
_SIZE_PREFERENCE = 0.15
"""A small patch matches by chance more easily, so matches are weighted by this power of their radii."""


class PoseSearch:
    """Templates of a model in some poses, each of which is centred and has a radius of 1."""

    def __init__(self, shape: DeformableShape, poses: list[Placement]) -> None:
        self._shape = shape
        self._poses = poses
        self._boundaries = [shape.compute_boundary(pose) for pose in self._poses]
        extent = max(np.abs(boundary.points).max() for boundary in self._boundaries) + _BACKGROUND_MARGIN / 2
        self._side = 2 * int(np.ceil(extent * _TEMPLATE_RADIUS))
        fine_side = _SUPERSAMPLING * self._side
        to_canvas = _SUPERSAMPLING * _TEMPLATE_RADIUS, fine_side / 2 * (1 + 1j)
        masks = [rasterise_rings(b.transform(*to_canvas).rings, (fine_side,) * 2) for b in self._boundaries]
        cells = np.reshape(masks, (len(masks), self._side, _SUPERSAMPLING, self._side, _SUPERSAMPLING))
        coverage = cells.mean(axis=(2, 4))
        sigma = _BACKGROUND_MARGIN * _TEMPLATE_RADIUS / 2
        blurred = ndimage.gaussian_filter(coverage, sigma, axes=(1, 2), mode="constant")
        weights = np.minimum(blurred / 0.05, 1).reshape(len(masks), -1)
        weights /= weights.sum(axis=1, keepdims=True)
        coverage = coverage.reshape(len(masks), -1)
        coverage -= (weights * coverage).sum(axis=1, keepdims=True)
        coverage /= np.sqrt((weights * coverage**2).sum(axis=1, keepdims=True))
        self._weights = np.ascontiguousarray(weights.T, np.float32)
        self._templates = np.ascontiguousarray((weights * coverage).T, np.float32)

    def search_image(
        self, image: ImagePyramid, min_radius: float, max_radius: float, count: int
    ) -> list[Placement]:
        """Return the distinct placements at which a template explains the most image variance."""
        steps = max(int(np.ceil(np.log(max_radius / min_radius) / np.log(_SIZE_RATIO))), 0)
        peaks = []
        for radius in np.geomspace(min_radius, max_radius, steps + 1):
            peaks += self._find_peaks(image, radius)
        ranked = [placement for _, placement in sorted(peaks, key=lambda peak: -peak[0])]
        return [ranked[index] for index in select_distinct(ranked, _MIN_POSE_DISTANCE, count)]

    def _find_peaks(self, image: ImagePyramid, radius: float) -> list[tuple[float, Placement]]:
        pixels = image.resize(radius / _TEMPLATE_RADIUS)
        height, width = pixels.shape[:2]
        pixels = pixels - pixels.mean(axis=(0, 1))
        # The floor keeps faint texture on a plain background from matching anything well.
        floor = 0.05 * pixels.var(axis=(0, 1)).sum() + 1e-9
        padding = (self._side // 2,) * 2
        padded = np.pad(np.dstack([pixels, (pixels**2).sum(axis=2)]), (padding, padding, (0, 0)), "edge")
        rows, columns = _find_salient_positions(pixels)
        windows = sliding_window_view(np.moveaxis(padded, 2, 0), (self._side,) * 2, axis=(1, 2))
        *bands, squares = windows[:, rows, columns].reshape(len(windows), len(rows), -1)
        explained = sum((patches @ self._templates) ** 2 for patches in bands)
        variances = squares @ self._weights - sum((patches @ self._weights) ** 2 for patches in bands)
        fractions = explained / (variances + floor)
        peaks = []
        ranked = np.argpartition(-fractions, min(_PEAKS_PER_SIZE, fractions.size - 1), axis=None)
        for index in ranked[:_PEAKS_PER_SIZE]:
            position, template = divmod(int(index), fractions.shape[1])
            pose = self._poses[template]
            shift = complex(columns[position] * image.width / width, rows[position] * image.height / height)
            placement = pose._replace(factor=pose.factor * radius, shift=shift)
            peaks.append((fractions[position, template] * radius**_SIZE_PREFERENCE, placement))
        return peaks

    def fit_to_box(self, low: complex, high: complex) -> list[Placement]:
        """Return the templates with about the box's aspect ratio, each placed so that it fills the box."""
        placements = []
        misfits = []
        for pose, boundary in zip(self._poses, self._boundaries, strict=True):
            z = boundary.points
            template_low = complex(z.real.min(), z.imag.min())
            template_high = complex(z.real.max(), z.imag.max())
            x_scale = (high - low).real / (template_high - template_low).real
            y_scale = (high - low).imag / (template_high - template_low).imag
            scale = np.sqrt(x_scale * y_scale)
            shift = (low + high - scale * (template_low + template_high)) / 2
            placements.append(pose._replace(factor=pose.factor * scale, shift=shift))
            misfits.append(abs(np.log(x_scale / y_scale)))
        return [p for p, misfit in zip(placements, misfits, strict=True) if misfit < min(misfits) + 0.3]

    def fit_to_outline(self, ring: np.ndarray, count: int) -> list[Placement]:
        """Return the templates that best overlap `ring` when given its centroid and radius of gyration."""
        [centre], [radius] = _compute_centres_and_radii([ring])
        centres, radii = _compute_centres_and_radii([max(b.rings, key=len) for b in self._boundaries])
        scale = 2 * _TEMPLATE_RADIUS / radius
        side = int(2 * np.abs(ring @ [1, 1j] - centre).max() * scale) + 8
        to_canvas = scale, side / 2 * (1 + 1j) - centre * scale
        target = rasterise_rings([(ring - (centre.real, centre.imag)) * scale + side / 2], (side, side))
        placements = []
        overlaps = []
        for pose, pose_centre, pose_radius in zip(self._poses, centres, radii, strict=True):
            shift = centre - pose_centre * radius / pose_radius
            placements.append(pose._replace(factor=pose.factor * radius / pose_radius, shift=shift))
            boundary = self._shape.compute_boundary(placements[-1]).transform(*to_canvas)
            mask = rasterise_rings(boundary.rings, (side, side))
            overlaps.append((mask & target).sum() / max((mask | target).sum(), 1))
        order = np.argsort(np.negative(overlaps), kind="stable")
        ranked = [placements[index] for index in order if overlaps[index] >= 0.8 * overlaps[order[0]]]
        return [ranked[index] for index in select_distinct(ranked, _MIN_POSE_DISTANCE, count)]


def _find_salient_positions(pixels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the rows and columns of the strongest difference-of-Gaussians responses at template size."""
    near, far = (
        ndimage.gaussian_filter(pixels, factor * _TEMPLATE_RADIUS, axes=(0, 1), truncate=2)
        for factor in (0.7, 1.6)
    )
    salience = ((near - far) ** 2).sum(axis=2)
    order = np.argsort(-salience, axis=None, kind="stable")
    return np.unravel_index(order[:_POSITIONS_PER_SIZE], salience.shape)


def _compute_centres_and_radii(rings: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each ring's centroid and radius of gyration."""
    centres, covariances = compute_centroids_and_covariances(compute_area_moments(Rings.from_arrays(rings)))
    return centres @ [1, 1j], np.sqrt(np.linalg.trace(covariances))
