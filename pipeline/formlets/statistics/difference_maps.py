"""Map where shapes differ: displacement along the mean outline, and area change inside it.

Each contrast is tested point by point. If only a region moves, a resistant fit on the stationary points
replaces the least-squares superimposition, which would spread the change over the whole shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
import xarray

from formlets.alignment.thin_plate import compute_spline_weights
from formlets.alignment.warping.fitting import WarpFitter, sample_interior
from formlets.core.errors import FormletsError, OptionError, format_list
from formlets.core.labels import as_text, format_label_value
from formlets.kernels.geometry.rings import as_xy
from formlets.kernels.geometry.self_intersections import smooth_until_simple
from formlets.model.spaces import LevelSetSpace
from formlets.statistics.linear_model import contrasts
from formlets.statistics.linear_model.anova import test_pointwise
from formlets.statistics.linear_model.findings import SIGNIFICANCE_LEVEL
from formlets.statistics.linear_model.linear_fit import LinearFit, is_estimable
from formlets.statistics.linear_model.model_spec import LinearModelSpec
from formlets.statistics.linear_model.permutation_tests import Permutations
from formlets.statistics.linear_model.study_design import StudyDesign
from formlets.statistics.responses import Responses

MAX_CONTRASTS = 32
_DIMS = {
    **dict.fromkeys(("before", "displacement", "outline_after"), ("point", "xy")),
    **dict.fromkeys(("outward", "p", "significant"), ("point",)),
    "sites": ("site", "xy"),
    **dict.fromkeys(("area_change", "area_p", "area_significant"), ("site",)),
    **dict.fromkeys(("grid_before", "grid_after"), ("line", "line_point", "xy")),
    **dict.fromkeys(("magnification", "is_local"), ()),
}
"""The dimensions of each variable of a map, after `contrast`."""
_SITE_COUNT = 200
_GRID_LINES = 25
_GRID_POINTS = 97
_SHIFTS = 256
_TRACKED_POINTS = 900
_MARGIN = 0.5
_SITE_NEIGHBOURHOOD = 0.2
_TARGET_DISPLACEMENT = 0.2
"""A drawn deformation is magnified until its maximum displacement is this fraction of the radius."""
_MAX_DISPLACEMENT_RATIO = 1.5
_MAX_RESIDUAL_RATIO = 0.4
"""The resistant fit may increase an outline's maximum displacement by more than `_MAX_DISPLACEMENT_RATIO`
only if it reduces the stationary points' displacement to at most this fraction."""
_MIN_DISPLACEMENT_FRACTION = 0.15
_MIN_AREA_CHANGE_FRACTION = 0.4
"""A point or site is significant only if it has this fraction of the maximum change. Otherwise, in a large
sample, the small changes that matching and smoothing spread around a local one would all be significant."""
_INLIER_FRACTION = 0.6
_STARTS = 32
_STEPS = 6
_OUTLIER_THRESHOLD = 4.0
"""A point is an outlier if its residual exceeds this multiple of the inliers' RMS residual."""
_PEAK_FRACTION = 0.6
_PEAK_RADIUS = 0.5
"""An outlier must also lie within this fraction of the radius from a point with a near-maximal residual."""


def map_differences(
    model: xarray.Dataset, spec: LinearModelSpec, reference: Any, permutations: Permutations
) -> xarray.Dataset:
    """Return a map for each level against the reference, or for a covariate."""
    study, mask = replace(spec, at_equal_size=False).build_study(model)
    spec.require_testable(study)
    responses = Responses.from_model(model, mask)
    if isinstance(responses.space, LevelSetSpace):
        raise FormletsError("A map needs corresponding points. Fit a model of the kind formlet or points.")
    mapper = _ContrastMapper.from_responses(responses)
    by_name = dict(_iter_contrasts(study, spec, reference))
    if (count := len(by_name)) > MAX_CONTRASTS:
        raise FormletsError(f"`by` makes {count:,} contrasts, and the limit is {MAX_CONTRASTS}.")
    maps = [mapper.map_contrast(name, *contrast, count, permutations) for name, contrast in by_name.items()]
    variables = {name: (("contrast", *_DIMS[name]), np.array([m[name] for m in maps])) for name in maps[0]}
    rows = {name: ("shape", model[name].values[mask]) for name in ("name", "source")}
    return xarray.Dataset(
        variables,
        {"contrast": np.array([*by_name], object), "xy": np.array(["x", "y"], object), **rows},
        {"landmarks": int(mapper.normals is None), "unit": study.unit_name, "unlabelled": int((~mask).sum())},
    )


def _iter_contrasts(
    study: StudyDesign, spec: LinearModelSpec, reference: Any
) -> Iterator[tuple[str, tuple[LinearFit, np.ndarray]]]:
    """Yield each contrast's name, its fit, and the design rows before and after."""
    design = study.design
    label = spec.by[0]
    labels = {name: design.predictors[name].label.casefold() for name in design.covariates}
    if covariates := [name for name in labels if labels[name] == label.casefold()]:
        if reference is not None or len(spec.by) > 1:
            raise OptionError(f"{label} is a covariate, so it is mapped alone and has no `reference`.")
        source = design.predictors[covariates[0]].source
        ranks = [round(quantile * (len(source) - 1)) for quantile in (0.05, 0.95)]
        ends = np.argsort(source, kind="stable")[ranks]
        if source[ends[0]] == source[ends[1]]:
            ends = np.array([source.argmin(), source.argmax()])
        rows = design.build_rows({name: design.predictors[name].get_columns(ends) for name in covariates})
        low, high = source[ends]
        yield f"{label} from {low:.4g} to {high:.4g}", (study.select_fit(covariates)[0], rows)
        return
    factors = spec.get_grouping_factors(design)
    if spec.formula is None and design.covariates:
        raise OptionError(f"{design.covariates[0]} is a covariate. To adjust for it, put it in `formula`.")
    levels, groups = design.find_factor_groups(factors)
    names = as_text(levels).tolist()
    if reference is not None and format_label_value(reference) not in names:
        listed = format_list(names, max_count=12)
        raise OptionError(f"`reference` must be one of {listed}, not {reference!r}.")
    base = 0 if reference is None else names.index(format_label_value(reference))
    rows = design.build_rows(contrasts.build_group_columns(design, factors, groups))
    for level, name in enumerate(names):
        if level != base:
            yield f"{name} against {names[base]}", (study.cell_fit, rows[[base, level]])


@dataclass(frozen=True)
class _ContrastMapper:
    """The mean shape as complex points, its outward `normals` (None for landmarks), and interior `sites`."""

    responses: Responses
    mean: np.ndarray
    normals: np.ndarray | None
    sites: np.ndarray

    @classmethod
    def from_responses(cls, responses: Responses) -> _ContrastMapper:
        mean = responses.space.mean.reshape(-1, 2) @ [1, 1j]
        if responses.space.options.landmarks:
            normals = None
            hull = shapely.multipoints(as_xy(mean)).convex_hull.buffer(0.02 * mean.std(), quad_segs=1)
            boundary = shapely.get_coordinates(hull)[:-1]
        else:
            tangents = np.roll(mean, -1) - np.roll(mean, 1)
            normals = -1j * tangents / np.maximum(np.abs(tangents), 1e-300)
            boundary = smooth_until_simple(as_xy(mean))
        return cls(responses, mean, normals, sample_interior(boundary @ [1, 1j], _SITE_COUNT))

    def map_contrast(
        self, name: str, fit: LinearFit, rows: np.ndarray, contrast_count: int, permutations: Permutations
    ) -> dict[str, Any]:
        """Map one contrast. If most points are stationary, superimpose the shapes on those points."""
        weights, inestimable = fit.compute_contrast_weights(rows[1] - rows[0])
        if not (is_estimable(inestimable) and weights.any() and fit.residual_df):
            raise FormletsError(f"The design does not allow {name} to be estimated and tested.")
        means = fit.aggregate_rows(self.responses.deviations)
        axes = np.ascontiguousarray(self.responses.axes).view(complex)
        predicted = contrasts.predict_values(fit, rows[:1], self.responses.deviations) @ self.responses.axes
        before = self.mean + predicted.view(complex)[0]
        null_model = contrasts.compute_orthogonal_complement(weights)

        def test_contrast(axes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """Return the effect, p-values and significance mask. By linearity, only `axes` are measured."""
            term = weights[:, None] / np.linalg.norm(weights)
            measured = np.tensordot(means.astype(np.float32), self._measure(axes).astype(np.float32), 1)
            null = test_pointwise(fit, measured, null_model, term, permutations)
            p = np.ones(len(self.mean) + len(self.sites)) if null is None else null.adjusted_p
            p = np.minimum(p * contrast_count, 1)
            effect = weights @ fit.basis.T @ means @ axes
            sizes = np.linalg.norm(self._measure(effect[None])[0, : len(self.mean)], axis=1)
            is_large = sizes >= _MIN_DISPLACEMENT_FRACTION * sizes.max()
            return effect, p, (p[: len(sizes)] <= SIGNIFICANCE_LEVEL) & is_large

        effect, p, significant = test_contrast(axes)
        is_local = False
        motions = _build_pose_basis(self.mean, self.responses.space.options.align)
        # Try the resistant fit only after a significant result; on null data it would add false positives.
        if significant.any() and motions.size:
            motion_components = self._extract_components(motions)
            effect_components = self._extract_components(effect[None])[0]
            is_stationary = _find_stationary_points(self.mean, effect_components, motion_components)
            design = motion_components[:, is_stationary].reshape(len(motion_components), -1).T
            targets = self._extract_components(axes)[:, is_stationary].reshape(len(axes), -1).T
            poses = np.linalg.lstsq(design, targets, 1e-3)[0]
            resistant = test_contrast(axes - poses.T @ motions)
            is_local = 0 < resistant[2].sum() < min(significant.sum(), len(significant) / 2)
            is_local &= not self._is_global_change(effect, resistant[0], is_stationary)
            effect, p, significant = resistant if is_local else (effect, p, significant)

        deformation = self._fit_deformation(before, effect)
        changes = np.abs(np.log(deformation["area_change"]))
        area_p = p[len(self.mean) :]
        # The interior is interpolated, so a site is significant only near a significant point.
        distances = np.abs(self.sites[:, None] - self.mean)
        is_near = distances <= distances.min(axis=1, keepdims=True) + _SITE_NEIGHBOURHOOD * self.mean.std()
        is_large = changes >= _MIN_AREA_CHANGE_FRACTION * changes.max(initial=0)
        is_marked = (is_near & significant).any(axis=1) & is_large
        outward = np.abs(effect) * np.nan if self.normals is None else (effect * self.normals.conj()).real
        return deformation | {
            "before": as_xy(before),
            "displacement": as_xy(effect),
            "outward": outward,
            "p": p[: len(self.mean)],
            "significant": significant,
            "area_p": area_p,
            "area_significant": (area_p <= SIGNIFICANCE_LEVEL) & is_marked,
            "is_local": is_local,
        }

    def _is_global_change(self, effect: np.ndarray, refitted: np.ndarray, is_stationary: np.ndarray) -> bool:
        """Return whether the resistant fit misreports a global change, such as narrowing, as a local one.

        Always False for landmarks: with few points, a least-squares fit can hide most of one displacement.
        """
        if self.normals is None:
            return False
        before = np.linalg.norm(self._extract_components(effect)[is_stationary])
        after = np.linalg.norm(self._extract_components(refitted)[is_stationary])
        has_grown = np.abs(refitted).max() > _MAX_DISPLACEMENT_RATIO * np.abs(effect).max()
        return bool(has_grown and after > _MAX_RESIDUAL_RATIO * before)

    @property
    def _smoothing(self) -> float:
        """The spline regularisation: interpolation for landmarks, noise smoothing for outline points."""
        return 1e-6 if self.normals is None else 0.03

    def _extract_components(self, displacements: np.ndarray) -> np.ndarray:
        """Return the normal component of `displacements` for an outline, or x and y for landmarks."""
        if self.normals is None:
            return as_xy(displacements)
        return (displacements * self.normals.conj()).real[..., None]

    def _measure(self, displacements: np.ndarray) -> np.ndarray:
        """Return the displacement components at each point, then the first-order area change at each site."""
        components = self._extract_components(displacements)
        radius = self.mean.std()
        step = 1e-4
        mean, sites = ((z - self.mean.mean()) / radius for z in (self.mean, self.sites))
        across, up = (
            compute_spline_weights(mean, sites + d, self._smoothing)
            - compute_spline_weights(mean, sites - d, self._smoothing)
            for d in (step, 1j * step)
        )
        divergence = (displacements.real @ across.T + displacements.imag @ up.T) / (2 * step)
        padding = ((0, 0), (0, 0), (0, components.shape[2] - 1))
        return np.concatenate([components, np.pad(divergence[..., None], padding)], axis=1)

    def _fit_deformation(self, before: np.ndarray, effect: np.ndarray) -> dict[str, Any]:
        """Fit a warp to the magnified `effect`, and apply it to the sites and the deformation grid."""
        max_displacement = max(np.abs(effect).max(), 1e-6 * before.std())
        magnification = max(np.rint(_TARGET_DISPLACEMENT * before.std() / max_displacement), 1)
        radius = self.mean.std()
        sites = as_xy(compute_spline_weights(self.mean / radius, self.sites / radius, 1e-6) @ before)
        low = as_xy(before).min(axis=0)
        high = as_xy(before).max(axis=0)
        sides = high - low + _MARGIN * radius
        corners = (low + high) / 2 + sides * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
        fitter = WarpFitter(before, _TRACKED_POINTS, corners @ [1, 1j], self._smoothing)
        warp = fitter.fit(before + magnification * effect, _SHIFTS)
        offsets = (np.linspace(-0.5, 0.5, count) for count in (_GRID_LINES, _GRID_POINTS))
        across, along = np.meshgrid(*offsets, indexing="ij")
        unit_grid = np.concatenate([np.dstack([across, along]), np.dstack([along, across])])
        grid = (low + high) / 2 + sides * unit_grid
        return {
            "sites": sites,
            "area_change": warp.area_change(sites) ** (1 / magnification),
            "magnification": magnification,
            "grid_before": grid,
            "grid_after": warp(grid),
            "outline_after": warp(as_xy(before)),
        }


def _build_pose_basis(mean: np.ndarray, align: str) -> np.ndarray:
    """Return one row of complex point displacements per infinitesimal pose change that `align` removes."""
    centred = (mean - mean.mean()) / mean.std()
    motions = np.array([np.ones(len(mean)), np.full(len(mean), 1j), 1j * centred, centred])
    return motions[: {"similarity": 4, "rigid": 3, "none": 0}[align]]


def _find_stationary_points(mean: np.ndarray, effect: np.ndarray, motions: np.ndarray) -> np.ndarray:
    """Return a mask of the points whose effect a change of pose explains, by least trimmed squares.

    `effect` has the shape (points, components), and `motions` has one such array for each change of pose.
    """
    count = max(round(_INLIER_FRACTION * len(mean)), min(3, len(mean)))

    def compute_squared_residuals(indices: np.ndarray) -> np.ndarray:
        design = motions[:, indices].reshape(len(motions), -1).T
        pose = np.linalg.lstsq(design, effect[indices].ravel(), 1e-3)[0]
        return ((effect - np.tensordot(pose, motions, 1)) ** 2).sum(axis=1)

    candidates = []
    # Each start assumes that the change is centred on one point.
    for centre in mean[:: max(len(mean) // _STARTS, 1)]:
        squares = -np.abs(mean - centre)
        for _ in range(_STEPS):
            squares = compute_squared_residuals(np.argsort(squares, kind="stable")[:count])
        candidates.append((np.sort(squares)[:count].mean(), squares))
    min_loss, squares = min(candidates, key=lambda candidate: candidate[0])
    is_outlying = squares > max(_OUTLIER_THRESHOLD**2 * min_loss, np.sort(squares)[count - 1])
    # Noise produces isolated outliers too. Excluding those from the fit would make them appear significant.
    peaks = mean[squares >= _PEAK_FRACTION**2 * squares.max()]
    return ~(is_outlying & (np.abs(mean[:, None] - peaks).min(axis=1) <= _PEAK_RADIUS * mean.std()))
