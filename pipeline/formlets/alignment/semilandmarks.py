"""Semilandmarks: points on curves, which slide to where they match the mean best."""

import functools
from dataclasses import dataclass

import numpy as np

from formlets.alignment.procrustes import conjugate_rows, require_count
from formlets.alignment.thin_plate import compute_bending_energy_matrix
from formlets.core.errors import FormletsError, format_count
from formlets.core.shapes import CURVE, Shapes

MAX_SLIDERS = 1024
_DEFAULT_MAX_POINTS = 50
_SLIDE_ITERATIONS = 9
"""Number of sliding iterations, as in geomorph."""
_OVERSAMPLING = 16
"""Number of stored curve points per interval between semilandmarks."""
_MIN_STEP = 0.1
_BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Semilandmarks:
    """Layout of a configuration of landmarks and curve points, and the means that they slide towards.

    Attributes
    ----------
    curve_points : ndarray of int
        Number of equally spaced points on each curve, including both endpoints.
    is_kept : ndarray of bool
        Mask of the landmarks and curve points in the configuration. Endpoints on a landmark are excluded.
    sliders : ndarray of shape (sliders, 3)
        Indices (before, slider, after) of each sliding landmark. The outer two define its tangent.
    means : complex ndarray of shape (1 + iterations, points)
        The mean before each sliding iteration and after the last, so that new specimens slide identically.
    """

    curve_points: np.ndarray
    is_kept: np.ndarray
    sliders: np.ndarray
    means: np.ndarray

    @property
    def landmark_count(self) -> int:
        return len(self.is_kept) - int(self.curve_points.sum())

    @functools.cached_property
    def curve_columns(self) -> list[np.ndarray]:
        """For each curve, the indices of its points among the landmarks and the points of all curves."""
        columns = np.arange(self.landmark_count, len(self.is_kept))
        return np.split(columns, np.cumsum(self.curve_points))[:-1]


def count_curve_points(shapes: Shapes, curve_points: int | None) -> np.ndarray:
    """Return the point count of each curve that most specimens have. The default is the digitised count."""
    curve_counts = np.bincount(shapes.ring_owners[shapes.roles == CURVE], minlength=len(shapes))
    if curve_points == 0 or not curve_counts.any():
        return np.empty(0, int)
    modal_count = np.bincount(curve_counts[curve_counts > 0]).argmax()
    digitised = shapes.rings.counts[_find_curve_rings(shapes, int(modal_count))]
    counts = np.clip(np.median(digitised, axis=0), 3, _DEFAULT_MAX_POINTS).astype(int)
    return counts if curve_points is None else np.full(modal_count, curve_points)


def _find_curve_rings(shapes: Shapes, count: int) -> np.ndarray:
    """Return the ring index of each specimen's curves, as (specimens, curves)."""
    rings = np.flatnonzero(shapes.roles == CURVE)
    counts = np.bincount(shapes.ring_owners[rings], minlength=len(shapes))
    remedy = "pass `curve_points=0` to model the landmarks alone"
    require_count(shapes, counts, count, format_count(count, "curve"), remedy)
    return rings.reshape(len(shapes), count)


def oversample_curves(shapes: Shapes, curve_points: np.ndarray, mirrored: np.ndarray) -> list[np.ndarray]:
    """Return each curve of all specimens as dense, equally spaced complex points: y up, then `mirrored`."""
    if not len(curve_points):
        return []
    curves = []
    curve_rings = _find_curve_rings(shapes, len(curve_points))
    for number, (rings, count) in enumerate(zip(curve_rings.T, curve_points, strict=True)):
        fractions = np.linspace(0, 1, _OVERSAMPLING * (count - 1) + 1)
        dense = np.empty((len(shapes), len(fractions)), complex)
        for row, ring in enumerate(rings):
            z = shapes.rings[ring] @ [1, 1j]
            lengths = np.append(0, np.cumsum(np.abs(np.diff(z))))
            if not lengths[-1] > 0:
                raise FormletsError(
                    f"Curve {number + 1} of {shapes.names[row]!r} has zero length or a missing point."
                )
            dense[row] = np.interp(fractions * lengths[-1], lengths, z)
        curves.append(conjugate_rows(dense, shapes.columns["y_down"] ^ mirrored))
    return curves


def build_layout(
    landmarks: np.ndarray, curves: list[np.ndarray], curve_points: np.ndarray, sliders: np.ndarray
) -> Semilandmarks:
    """Validate `sliders`, and return a layout without endpoints that repeat a landmark or an endpoint."""
    count = landmarks.shape[1]
    if sliders.size and sliders.max() >= count:
        raise FormletsError(f"`sliders` names landmark {sliders.max() + 1}, but the shapes have {count}.")
    if len(sliders) + curve_points.sum() > MAX_SLIDERS:
        raise FormletsError(f"There are over {MAX_SLIDERS:,} semilandmarks. Pass a lower `curve_points`.")
    point_mask = [True] * count
    fixed = landmarks
    for curve in curves:
        curve_mask = np.ones((curve.shape[1] - 1) // _OVERSAMPLING + 1, bool)
        step = np.abs(np.diff(curve)).sum(axis=1) / (len(curve_mask) - 1)
        for end in (0, -1):
            curve_mask[end] = np.median(np.abs(fixed - curve[:, [end]]).min(axis=1) / step) > 0.5
            fixed = np.c_[fixed, curve[:, end]]
        point_mask += curve_mask.tolist()
    return Semilandmarks(curve_points, np.array(point_mask), sliders, np.empty((0, sum(point_mask)), complex))


class Specimens:
    """Mutable configurations during semilandmark sliding, in input coordinates with y up."""

    def __init__(self, layout: Semilandmarks, landmarks: np.ndarray, curves: list[np.ndarray]) -> None:
        self._layout = layout
        self._landmarks = landmarks.copy()
        self._curves = curves
        self._positions = [
            np.tile(np.arange(count, dtype=float), (len(landmarks), 1)) for count in layout.curve_points
        ]
        self._origins = self.points.mean(axis=1, keepdims=True)

    @property
    def points(self) -> np.ndarray:
        on_curves = map(_interpolate_curve, self._curves, self._positions, strict=True)
        return np.concatenate([self._landmarks, *on_curves], axis=1)[:, self._layout.is_kept]

    @property
    def origins(self) -> np.ndarray:
        """The specimens' centres. If `sliders` are listed, the centres before sliding, as in geomorph."""
        return self._origins if len(self._layout.sliders) else self.points.mean(axis=1, keepdims=True)

    def compute_centroid_sizes(self) -> np.ndarray:
        return np.linalg.norm(self.points - self.origins, axis=1, keepdims=True)

    def slide_to_mean(self, mean: np.ndarray, sizes: np.ndarray, criterion: str) -> np.ndarray:
        """Alternate averaging the specimens and sliding them. Return the mean of every iteration."""
        means = [self._compute_aligned_mean(mean, sizes)]
        for _ in range(_SLIDE_ITERATIONS * (criterion != "none")):
            self.slide(means[-1], sizes, criterion == "bending")
            means.append(self._compute_aligned_mean(means[-1], sizes))
        return np.array(means)

    def _compute_aligned_mean(self, mean: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the mean of the specimens after dividing them by `sizes` and rotating them onto `mean`."""
        z = (self.points - self.origins) / sizes
        return (z * np.exp(-1j * np.angle(z @ mean.conj()))[:, None]).mean(axis=0)

    def slide(self, mean: np.ndarray, sizes: np.ndarray, by_bending: bool) -> None:
        """Move each slider along its tangent to minimise bending energy or Procrustes distance."""
        layout = self._layout
        z = self.points - self.origins
        poses = sizes * np.exp(1j * np.angle(z @ mean.conj()))[:, None]
        deviations = z / poses - mean / np.linalg.norm(mean)
        before, slider_indices, after = layout.sliders.T
        tangents = [self._landmarks[:, after] - self._landmarks[:, before]]
        for curve, positions in zip(self._curves, self._positions, strict=True):
            inner = positions[:, 1:-1]
            tangents.append(_interpolate_curve(curve, inner + 0.5) - _interpolate_curve(curve, inner - 0.5))
        indices = np.concatenate([slider_indices, *(columns[1:-1] for columns in layout.curve_columns)])
        indices = (np.cumsum(layout.is_kept) - 1)[indices]
        directions = np.concatenate(tangents, axis=1) / poses
        if by_bending:
            steps = _solve_bending_steps(compute_bending_energy_matrix(mean), indices, directions, deviations)
        else:
            steps = -(deviations[:, indices] * directions.conj()).real / (np.abs(directions) ** 2 + 1e-30)

        boundaries = np.cumsum([block.shape[1] for block in tangents])[:-1]
        slider_steps, *curve_steps = np.split(steps, boundaries, axis=1)
        self._landmarks[:, slider_indices] += slider_steps * tangents[0]
        for positions, moves in zip(self._positions, curve_steps, strict=True):
            # The tangent approximation is only local, and the points must stay in order.
            positions[:, 1:-1] += np.clip(moves, -1, 1)
            gaps = np.maximum(np.diff(positions, axis=1), _MIN_STEP)
            positions[:, 1:] = np.cumsum(gaps, axis=1) * (gaps.shape[1] / gaps.sum(axis=1, keepdims=True))


def _interpolate_curve(curve: np.ndarray, positions: np.ndarray) -> np.ndarray:
    dense = np.clip(positions * _OVERSAMPLING, 0, curve.shape[1] - 1)
    before = np.minimum(dense.astype(int), curve.shape[1] - 2)
    low = np.take_along_axis(curve, before, axis=1)
    return low + (dense - before) * (np.take_along_axis(curve, before + 1, axis=1) - low)


def _solve_bending_steps(
    energy: np.ndarray, indices: np.ndarray, directions: np.ndarray, deviations: np.ndarray
) -> np.ndarray:
    forces = -((deviations @ energy[:, indices]) * directions.conj()).real
    slider_energy = energy[np.ix_(indices, indices)]
    steps = np.empty(directions.shape)
    block = _BLOCK_VALUES // slider_energy.size + 1
    for start in range(0, len(steps), block):
        rows = slice(start, start + block)
        stiffness = (directions[rows, :, None] * directions[rows, None].conj()).real * slider_energy
        # The ridge fixes sliders that can move jointly at zero bending energy, as around an ellipse.
        ridge = 1e-10 * np.trace(stiffness, axis1=1, axis2=2) / len(indices) + 1e-30
        stiffness += ridge[:, None, None] * np.eye(len(indices))
        steps[rows] = np.linalg.solve(stiffness, forces[rows, :, None])[..., 0]
    return steps


def orient_curves(
    layout: Semilandmarks, landmarks: np.ndarray, curves: list[np.ndarray], mean: np.ndarray
) -> list[np.ndarray]:
    """Return `curves`, reversing those that were digitised in the opposite direction to those of `mean`."""
    centre = mean[: landmarks.shape[1]].mean()
    mean_landmarks = mean[: landmarks.shape[1]] - centre
    similarity = (landmarks @ mean_landmarks.conj())[:, None] / np.vdot(mean_landmarks, mean_landmarks)
    expected = landmarks.mean(axis=1, keepdims=True) + similarity * (mean - centre)
    oriented = []
    for curve, columns in zip(curves, layout.curve_columns, strict=True):
        inner = curve[:, _OVERSAMPLING:-1:_OVERSAMPLING]
        expected_inner = expected[:, (np.cumsum(layout.is_kept) - 1)[columns[1:-1]]]
        forward, backward = (np.abs(z - expected_inner).sum(axis=1) for z in (inner, inner[:, ::-1]))
        oriented.append(np.where((backward < forward)[:, None], curve[:, ::-1], curve))
    return oriented
