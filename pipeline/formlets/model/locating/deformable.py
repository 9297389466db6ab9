"""A shape model as a boundary that is deformed by its scores.

In this module the mean is centred and has unit radius, y points down as in an image, and scores are in
standard deviations.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import xarray
from scipy import ndimage

from formlets.kernels.geometry.contours import trace_contours
from formlets.kernels.geometry.rings import as_xy, compute_signed_area, make_subsample_slice
from formlets.model.reconstruction import get_modes, get_space, require_outline
from formlets.model.spaces import LevelSetSpace

_MIN_POINTS = 128
_MAX_TYPICAL_SHAPES = 7
_TYPICAL_SAMPLE_SIZE = 500


class Boundary(NamedTuple):
    """Points along the rings of a shape, as complex numbers.

    Attributes
    ----------
    points, normals : complex ndarray
        The normals are unit vectors that point out of the shape.
    length_fractions : ndarray
        The fraction of the total boundary length that each point represents.
    motions : ndarray of shape (points, modes)
        The displacement of each point along its normal per unit of each score.
    offsets : ndarray of int
        Where each ring starts, and where the last one ends.
    """

    points: np.ndarray
    normals: np.ndarray
    length_fractions: np.ndarray
    motions: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_ring(cls, ring: np.ndarray, loadings: np.ndarray) -> Boundary:
        """Return the boundary of a complex ring whose points move by `loadings` (modes, points)."""
        tangents = np.concatenate([ring[1:], ring[:1]]) - np.concatenate([ring[-1:], ring[:-1]])
        lengths = np.maximum(np.abs(tangents), 1e-12)
        normals = tangents / lengths * (-1j if compute_signed_area(ring) > 0 else 1j)
        motions = (loadings * normals.conj()).real.T
        return cls(ring, normals, lengths / lengths.sum(), motions, np.array([0, len(ring)]))

    @property
    def rings(self) -> list[np.ndarray]:
        return np.split(as_xy(self.points), self.offsets[1:-1])

    def transform(self, factor: complex, shift: complex) -> Boundary:
        """Return the boundary after the similarity transform ``z * factor + shift``."""
        return self._replace(
            points=self.points * factor + shift,
            normals=self.normals * (factor / abs(factor)),
            motions=self.motions * abs(factor),
        )


class Placement(NamedTuple):
    """A model instance in an image. Its points are the model's points times `factor`, plus `shift`."""

    factor: complex
    shift: complex
    scores: np.ndarray
    is_mirrored: bool = False

    @property
    def radius(self) -> float:
        return abs(self.factor)

    def compute_distance(self, other: Placement) -> float:
        """Return the approximate displacement of a point between the two poses, in radii."""
        if self.is_mirrored != other.is_mirrored:
            return np.inf
        return (abs(self.factor - other.factor) + abs(self.shift - other.shift)) / other.radius


def select_distinct(placements: list[Placement], min_distance: float, count: int) -> list[int]:
    """Return the first `count` indices whose placements are over `min_distance` from all earlier choices."""
    selected: list[int] = []
    for index, placement in enumerate(placements):
        distances = (placement.compute_distance(placements[other]) for other in selected)
        if len(selected) < count and all(distance > min_distance for distance in distances):
            selected.append(index)
    return selected


@dataclass(frozen=True)
class DeformableShape:
    """The mean and the modes of points that follow an outline.

    Attributes
    ----------
    mean, loadings : ndarray
        A loading is a mode times its standard deviation.
    centre, radius
        Centre and radius of the mean in the model's frame.
    typical_scores : ndarray
        The scores of the mean, and of a few shapes that represent the population.
    """

    mean: np.ndarray
    loadings: np.ndarray
    centre: complex
    radius: float
    typical_scores: np.ndarray

    has_fixed_points: ClassVar = True
    """Whether the boundary points correspond across shapes."""

    @classmethod
    def from_model(cls, model: xarray.Dataset) -> DeformableShape:
        space = get_space(model)
        deviations = np.sqrt(model["variance"].values)
        loadings = np.ascontiguousarray(get_modes(model) * deviations[:, None])
        typical = _find_typical_scores(model["scores"].values) / deviations
        shape: DeformableShape
        if isinstance(space, LevelSetSpace):
            fields = loadings.reshape(-1, *space.shape)
            shape = _DeformableField(space.mean.reshape(space.shape), fields, 0j, 1, typical, space.box)
        else:
            require_outline(model)
            points, *modes = map(cls.densify_ring, (space.mean.view(complex), *loadings.view(complex)))
            shape = cls(points, np.array(modes), 0j, 1, typical)
        boundary = shape._compute_model_boundary(typical[0])
        centre = boundary.length_fractions @ boundary.points
        radius = np.sqrt(boundary.length_fractions @ np.abs(boundary.points - centre) ** 2)
        return replace(shape, centre=complex(centre), radius=float(radius))

    @staticmethod
    def densify_ring(ring: np.ndarray) -> np.ndarray:
        """Return a complex ring with its edges subdivided to give at least `_MIN_POINTS` points."""
        positions = np.arange(0, len(ring), 1 / -(-_MIN_POINTS // len(ring)))
        return np.interp(positions, np.arange(len(ring)), ring, period=len(ring))

    def compute_boundary(self, placement: Placement) -> Boundary:
        """Return the boundary of `placement`, in image coordinates."""
        boundary = self._compute_model_boundary(placement.scores)
        boundary = boundary.transform(1 / self.radius, -self.centre / self.radius)
        if not placement.is_mirrored:
            boundary = boundary._replace(points=boundary.points.conj(), normals=boundary.normals.conj())
        return boundary.transform(placement.factor, placement.shift)

    def to_image_coordinates(self, z: np.ndarray, placement: Placement) -> np.ndarray:
        """Return points `z` of the model's frame in image coordinates."""
        z = (z - self.centre) / self.radius
        return (z if placement.is_mirrored else z.conj()) * placement.factor + placement.shift

    def _compute_model_boundary(self, scores: np.ndarray) -> Boundary:
        return Boundary.from_ring(self.mean + scores @ self.loadings, self.loadings)


@dataclass(frozen=True)
class _DeformableField(DeformableShape):
    """The mean and the modes of signed distances, on a grid over `box`."""

    box: np.ndarray

    has_fixed_points: ClassVar = False

    def _compute_model_boundary(self, scores: np.ndarray) -> Boundary:
        cell = self.box[2] / len(self.mean)
        field = (self.mean + np.tensordot(scores, self.loadings, 1)) / cell
        # Ensure a non-empty interior for any scores, so that the fit has a boundary to recover from.
        field -= max(field.min() + 1, 0)
        rings = trace_contours(field < 0, -field).rings
        positions = rings.xy.T[::-1] - 0.5
        y_gradient, x_gradient = (
            ndimage.map_coordinates(g, positions, order=1, mode="nearest") for g in np.gradient(field)
        )
        slopes = np.maximum(np.hypot(x_gradient, y_gradient), 0.3)
        rows, columns = np.clip(np.rint(positions).astype(int), 0, len(field) - 1)
        lengths = np.concatenate([np.hypot(*(np.roll(xy, -1, 0) - np.roll(xy, 1, 0)).T) for xy in rings])
        return Boundary(
            (rings.xy * cell + self.box[:2]) @ [1, 1j],
            np.exp(1j * np.arctan2(y_gradient, x_gradient)),
            lengths / lengths.sum(),
            -self.loadings[:, rows, columns].T / slopes[:, None],
            rings.offsets,
        )


def _find_typical_scores(scores: np.ndarray) -> np.ndarray:
    """Return a row of zeros, then the centres of clusters found by repeatedly bisecting the widest."""
    clusters = [scores[make_subsample_slice(len(scores), _TYPICAL_SAMPLE_SIZE)]]
    while len(clusters) < min(_MAX_TYPICAL_SHAPES, len(scores)):
        clusters.sort(key=lambda rows: len(rows) * rows.var(axis=0).sum())
        centred = clusters[-1] - clusters[-1].mean(axis=0)
        is_upper = centred @ np.linalg.svd(centred, full_matrices=False)[2][0] > 0
        if is_upper.all() or not is_upper.any():
            break
        clusters[-1:] = clusters[-1][is_upper], clusters[-1][~is_upper]
    return np.array([np.zeros(scores.shape[1]), *(rows.mean(axis=0) for rows in clusters)])
