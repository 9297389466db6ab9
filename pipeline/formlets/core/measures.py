"""Classic shape measures, such as area and solidity. docs/features.md defines them."""

import functools
from collections.abc import Iterable

import numpy as np

from formlets.core.calibration import parse_pixel_sizes
from formlets.core.shapes import OUTLINE, Shapes
from formlets.kernels.features.fourier import compute_symmetry_and_smoothness
from formlets.kernels.features.sampling import sample_standard_curves
from formlets.kernels.geometry.contour_smoothing import smooth_pixel_contours
from formlets.kernels.geometry.hull import compute_convex_hulls, compute_feret_diameters
from formlets.kernels.geometry.moments import compute_area_moments, compute_centroids_and_covariances
from formlets.kernels.geometry.rings import Rings

POSE_MEASURES = ("centroid_x", "centroid_y", "min_x", "min_y", "max_x", "max_y", "orientation")
"""The measures of position and orientation, as opposed to size and shape."""
BASIC_MEASURES = (
    *("area", "perimeter", *POSE_MEASURES, "major_axis", "minor_axis", "equivalent_diameter"),
    *("feret_max", "feret_min", "convex_area", "eccentricity", "elongation", "aspect_ratio", "extent"),
    *("solidity", "convexity", "circularity", "symmetry", "roughness", "parts", "holes", "hole_area"),
)


def compute_measures(shapes: Shapes, names: Iterable[str] = BASIC_MEASURES) -> dict[str, np.ndarray]:
    """Return the measures `names` of each shape, with NaN for shapes that have no usable outline."""
    regions = Regions(shapes)
    values = {name: np.full(len(shapes), np.nan) for name in names}
    if len(regions.rows):
        for name in values:
            values[name][regions.rows] = regions.measure(name)
    return values


class Regions:
    """The shapes that have a usable outline, with lazily computed measures.

    Attributes
    ----------
    rows : ndarray of int
        The rows of those shapes.
    """

    def __init__(self, shapes: Shapes) -> None:
        outlines = np.flatnonzero((shapes.roles == OUTLINE) & np.repeat(shapes.usable, shapes.ring_counts))
        self.rows, self._main_rings, self._owners = np.unique(
            shapes.ring_owners[outlines], return_index=True, return_inverse=True
        )
        self._rings = shapes.rings if len(outlines) == len(shapes.rings) else shapes.rings.take(outlines)
        self._is_hole = shapes.holes[outlines]
        self._pixel_sizes = parse_pixel_sizes(shapes)[self.rows][self._owners]

    def measure(self, name: str) -> np.ndarray:
        """Return one of the `BASIC_MEASURES`."""
        if name in ("symmetry", "roughness"):
            return self._outline_measures[name]
        if name in self._area_measures:
            return self._area_measures[name]
        return self._hull_measures[name]

    def get_main_outlines(self) -> Rings:
        """Return each shape's main outline, with pixel contours smoothed."""
        has_only_main_rings = len(self._main_rings) == len(self._rings)
        return self._smooth_rings if has_only_main_rings else self._smooth_rings.take(self._main_rings)

    def compute_hole_and_part_fractions(self) -> np.ndarray:
        """Return the fractions of the filled area that lie in holes, and in parts other than the first."""
        if len(self._main_rings) == len(self._rings):
            return np.zeros((len(self.rows), 2))
        areas = self._ring_moments[:, 0, 0]
        filled = self._sum_by_shape(areas * ~self._is_hole)
        hole_areas = self._sum_by_shape(areas * self._is_hole)
        return np.c_[hole_areas, filled - areas[self._main_rings]] / filled[:, None]

    def _sum_by_shape(self, by_ring: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_ring, self._main_rings)

    def _group_points_by_shape(self, rings: Rings) -> Rings:
        return Rings(rings.xy, rings.offsets[np.append(self._main_rings, len(rings))])

    @functools.cached_property
    def _origins(self) -> np.ndarray:
        """A vertex of each shape. Moments lose precision if their origin is far from the shape."""
        return self._rings.xy[self._rings.offsets[self._main_rings]]

    @functools.cached_property
    def _ring_moments(self) -> np.ndarray:
        return compute_area_moments(self._rings.translate(-self._origins[self._owners]))

    @functools.cached_property
    def _smooth_rings(self) -> Rings:
        return smooth_pixel_contours(self._rings, self._pixel_sizes)

    @functools.cached_property
    def _area_measures(self) -> dict[str, np.ndarray]:
        moments = self._sum_by_shape(self._ring_moments * np.where(self._is_hole, -1, 1)[:, None, None])
        area = moments[:, 0, 0]
        centres, covariances = compute_centroids_and_covariances(moments)
        minor, major = 4 * np.sqrt(np.maximum(np.linalg.eigvalsh(covariances), 0)).T
        angle = np.arctan2(2 * covariances[:, 0, 1], covariances[:, 0, 0] - covariances[:, 1, 1]) / 2
        perimeter = self._sum_by_shape(self._smooth_rings.compute_lengths())
        bounds = self._group_points_by_shape(self._rings).compute_bounds()
        poses = np.c_[centres + self._origins, bounds, np.degrees(angle)]
        with np.errstate(divide="ignore"):
            aspect_ratio = major / minor
        return dict(zip(POSE_MEASURES, poses.T, strict=True)) | {
            "area": area,
            "perimeter": perimeter,
            "major_axis": major,
            "minor_axis": minor,
            "equivalent_diameter": np.sqrt(4 * area / np.pi),
            "eccentricity": np.sqrt(1 - (minor / major) ** 2),
            "elongation": 1 - minor / major,
            "aspect_ratio": aspect_ratio,
            "extent": area / (bounds[:, 2:] - bounds[:, :2]).prod(axis=1),
            "circularity": 4 * np.pi * area / perimeter**2,
            "parts": np.bincount(self._owners, ~self._is_hole),
            "holes": np.bincount(self._owners, self._is_hole),
            "hole_area": self._sum_by_shape(self._ring_moments[:, 0, 0] * self._is_hole),
        }

    @functools.cached_property
    def _hull_measures(self) -> dict[str, np.ndarray]:
        hulls = smooth_hulls = compute_convex_hulls(self._group_points_by_shape(self._rings))
        if self._smooth_rings is not self._rings:
            smooth_hulls = compute_convex_hulls(self._group_points_by_shape(self._smooth_rings))
        outer_perimeter = self._sum_by_shape(self._smooth_rings.compute_lengths() * ~self._is_hole)
        convex_area = compute_ring_areas(hulls)
        feret_min, feret_max = compute_feret_diameters(hulls).T
        return {
            "feret_max": feret_max,
            "feret_min": feret_min,
            "convex_area": convex_area,
            "solidity": self._area_measures["area"] / convex_area,
            "convexity": smooth_hulls.compute_lengths() / outer_perimeter,
        }

    @functools.cached_property
    def _outline_measures(self) -> dict[str, np.ndarray]:
        curves = sample_standard_curves(self.get_main_outlines())
        symmetry, smoothness = compute_symmetry_and_smoothness(curves)
        return {"symmetry": symmetry, "roughness": np.maximum(1 - smoothness, 0)}


def compute_ring_areas(rings: Rings) -> np.ndarray:
    """Return the area that each ring encloses, ignoring non-finite points."""
    is_finite = np.isfinite(rings.xy).all(axis=1)
    finite = Rings(rings.xy[is_finite], np.append(0, np.cumsum(is_finite))[rings.offsets])
    origins = np.zeros((len(finite), 2))
    origins[finite.counts > 0] = finite.xy[finite.offsets[:-1][finite.counts > 0]]
    return compute_area_moments(finite.translate(-origins))[:, 0, 0]
