"""Fit a warp to corresponding points: an affine map, and then local shifts."""

import numpy as np
import shapely

from formlets.alignment.thin_plate import compute_spline_weights
from formlets.alignment.warping.warps import ShiftChain, Warp, to_homogeneous_matrix
from formlets.kernels.codec import shift_pursuit as pursuit
from formlets.kernels.geometry.rings import as_xy, make_subsample_slice

_SPLINE_POINTS = 128
_SPLINE_SMOOTHING = 1.0
_SPLINE_WEIGHT = 0.005
_REGION_WEIGHT = 2.0
_AREA_WEIGHT = 1e-3
_STRAIN_WEIGHT = 1e-6
"""These weights apply to the whole interior, relative to 1 for the whole outline at unit radius."""
_TOLERANCE = 1e-3
"""Fitting stops when the cost equals an error of this fraction of the radius at every outline point."""
_MAX_RADIUS = 3.0
_MIN_RADIUS = 1 / 128
"""A fraction of the perimeter. Smaller shifts fit noise and crease the interior."""
_MIN_STRETCH_RATIO = 0.02
"""Minimum ratio of the affine map's smaller singular value to its larger one."""


def _compute_frame(z: np.ndarray) -> np.ndarray:
    """Return the (2, 3) affine map to `z` from the plane in which `z` is centred and has unit radius."""
    return np.array([[z.std(), 0, z.real.mean()], [0, z.std(), z.imag.mean()]])


def sample_interior(outline: np.ndarray, count: int) -> np.ndarray:
    """Return about `count` complex grid points inside the complex ring `outline`."""
    polygon = shapely.polygons(as_xy(outline))
    west, south, east, north = polygon.bounds
    step = np.sqrt(max(polygon.area, (east - west) * (north - south) / 400) / count)
    grid = np.add.outer(1j * np.arange(south + step / 2, north, step), np.arange(west + step / 2, east, step))
    return grid[shapely.contains_xy(polygon, grid.real, grid.imag)]


def _clamp_singular_values(linear: np.ndarray) -> np.ndarray:
    """Return a matrix near `linear` that is well conditioned and has a positive determinant."""
    left, singular_values, right = np.linalg.svd(linear)
    if np.linalg.det(left @ right) < 0:
        left[:, 1] *= -1
        singular_values[1] = 0
    return left * np.maximum(singular_values, _MIN_STRETCH_RATIO * singular_values[0]) @ right


class WarpFitter:
    """Fitter of warps from one outline of complex points to targets with corresponding points.

    Two terms regularise the interior: a penalty on uneven area change and strain, and a weak attraction to
    the positions that a smoothing spline predicts.

    With a `region`, the warp instead follows a spline with the given `smoothing` inside that ring. Local
    changes then stay local, as a difference map requires, and the points need not form an outline.
    """

    def __init__(
        self,
        outline: np.ndarray,
        inner_count: int = 128,
        region: np.ndarray | None = None,
        smoothing: float = _SPLINE_SMOOTHING,
    ) -> None:
        spline_weight, area_weight = (_SPLINE_WEIGHT, _AREA_WEIGHT) if region is None else (_REGION_WEIGHT, 0)
        self._frame = _compute_frame(outline)
        region = ((outline if region is None else region) - outline.mean()) / outline.std()
        outline = (outline - outline.mean()) / outline.std()
        inner = sample_interior(region, inner_count)
        self._knots = make_subsample_slice(len(outline), _SPLINE_POINTS)
        self._spline = compute_spline_weights(outline[self._knots], inner, smoothing)
        points = np.r_[outline, inner]
        self._terms = np.c_[as_xy(points), np.ones(len(points))]
        inner_weights = (np.arange(len(points)) >= len(outline)) * len(outline) / max(len(inner), 1)
        weights = np.where(inner_weights, spline_weight * inner_weights, 1)
        strain_weights = _STRAIN_WEIGHT * np.where(inner_weights, inner_weights, 1)
        self._weights = np.array([weights, 0 * weights, weights, area_weight * inner_weights, strain_weights])
        roots = np.sqrt(weights)
        self._least_squares = np.linalg.pinv(self._terms * roots[:, None]) * roots
        self._radii = (min(_MIN_RADIUS * np.abs(outline - np.roll(outline, 1)).sum(), 0.2), _MAX_RADIUS)

    def start_fit(self, target: np.ndarray) -> WarpBuilder:
        """Fit the affine map onto `target`, and return a builder to which shifts can be added."""
        goals = (target - target.mean()) / target.std()
        goals = np.r_[goals, self._spline @ as_xy(goals[self._knots]) @ [1, 1j]]
        affine = (self._least_squares @ as_xy(goals)).T
        affine[:, :2] = _clamp_singular_values(affine[:, :2])
        table = pursuit.build_point_table(self._terms @ affine.T @ [1, 1j], goals, self._weights)
        source = (to_homogeneous_matrix(self._frame) @ np.linalg.inv(to_homogeneous_matrix(affine)))[:2]
        return WarpBuilder(table, self._radii, source, target)

    def fit(self, target: np.ndarray, max_shifts: int) -> Warp:
        """Return the warp onto a target."""
        builder = self.start_fit(target)
        builder.add_shifts(max_shifts)
        return builder.warp


class WarpBuilder:
    """A warp to which shifts are added incrementally. Its goals can change between additions."""

    def __init__(
        self, table: np.ndarray, radii: tuple[float, float], source: np.ndarray, target: np.ndarray
    ) -> None:
        self._table = table
        self._radii = radii
        self._source = source
        self._target = target
        self._on_outline = slice(len(target))
        self._shifts: list[np.ndarray] = []

    def add_shifts(self, max_count: int) -> bool:
        """Add up to `max_count` shifts, and return whether fewer sufficed to reach the goals."""
        target_cost = len(self._target) * _TOLERANCE**2
        self._shifts.append(pursuit.fit_shifts(self._table, max_count, self._radii, target_cost))
        return len(self._shifts[-1]) < max_count

    @property
    def warp(self) -> Warp:
        return Warp(ShiftChain(np.concatenate(self._shifts)), self._source, _compute_frame(self._target))

    @property
    def outline(self) -> np.ndarray:
        """The current outline points, in the target's coordinates."""
        x, y = self._table[[pursuit.X, pursuit.Y], self._on_outline].astype(float)
        return (x + 1j * y) * self._target.std() + self._target.mean()

    def set_goals(self, goals: np.ndarray, tangents: np.ndarray, tangential_weight: float) -> None:
        """Set the outline points' goals. Errors along the unit `tangents` have `tangential_weight`, not 1."""
        goals = (goals - self._target.mean()) / self._target.std()
        x, y = as_xy(tangents).T * np.sqrt(1 - tangential_weight)
        rows = [pursuit.TARGET_X, pursuit.TARGET_Y, pursuit.XX, pursuit.XY, pursuit.YY]
        self._table[rows, self._on_outline] = [goals.real, goals.imag, 1 - x * x, -x * y, 1 - y * y]

    def scale_spline_weight(self, factor: float) -> None:
        """Multiply the weight of the interior points' spline term by `factor`."""
        self._table[[pursuit.XX, pursuit.YY], len(self._target) :] *= factor
