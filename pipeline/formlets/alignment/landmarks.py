"""Landmark configurations: extraction, imputation of missing landmarks, and the Procrustes mean."""

from dataclasses import dataclass, replace

import numpy as np

from formlets.alignment import semilandmarks as sliding
from formlets.alignment.procrustes import (
    MatchedPoints,
    compute_procrustes_mean,
    compute_upright_rotation,
    conjugate_rows,
    detect_mirrored,
    find_central_row,
    find_modelled_rings,
    require_count,
)
from formlets.alignment.semilandmarks import Semilandmarks, Specimens
from formlets.alignment.thin_plate import compute_spline_weights
from formlets.core.errors import FormletsError, format_list
from formlets.core.options import ModelOptions
from formlets.core.shapes import Shapes


def gather_landmarks(shapes: Shapes, count: int | None = None) -> np.ndarray:
    """Return usable shapes' landmarks as complex rows with y up. `count` defaults to the most common."""
    indices = find_modelled_rings(shapes, True)
    counts = shapes.rings.counts[indices]
    count = count or int(np.bincount(counts).argmax())
    require_count(shapes, counts, count, f"{count} landmarks", "drop `landmarks=True`")
    rings = shapes.rings if len(indices) == len(shapes.rings) else shapes.rings.take(indices)
    z = rings.xy.view(complex).reshape(len(indices), count)
    if (is_degenerate := (z == z[:, :1]).all(axis=1) | (np.isfinite(z).sum(axis=1) < 3)).any():
        name = shapes.names[is_degenerate.argmax()]
        raise FormletsError(f"{name!r} has fewer than 3 finite landmarks, or they are all identical.")
    return conjugate_rows(z, shapes.columns["y_down"])


def _require_complete(z: np.ndarray, shapes: Shapes, options: ModelOptions) -> None:
    if not options.impute_missing and (has_missing := ~np.isfinite(z).all(axis=1)).any():
        raise FormletsError(
            f"Landmarks are missing from {format_list(shapes.columns['name'][has_missing].tolist())}. "
            "Leave those shapes out, or fit the model with `impute_missing=True`."
        )


def _impute_by_spline(z: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Impute missing landmarks by the thin-plate spline from `mean` to the observed landmarks."""
    rows = np.flatnonzero(~np.isfinite(z).all(axis=1))
    z = z.copy() if len(rows) else z
    for row in rows:
        is_observed = np.isfinite(z[row])
        weights = compute_spline_weights(mean[is_observed], mean[~is_observed])
        z[row, ~is_observed] = weights @ z[row, is_observed]
    return z


def _compute_incomplete_mean(z: np.ndarray, options: ModelOptions) -> np.ndarray:
    """Return the mean of the complete specimens or, if under half are complete, of all observed landmarks."""
    is_observed = np.isfinite(z)
    is_complete = is_observed.all(axis=1)
    if 2 * is_complete.sum() >= len(z):
        return compute_procrustes_mean(z if is_complete.all() else z[is_complete], options)
    if len(unobserved := np.flatnonzero(~is_observed.any(axis=0))):
        raise FormletsError(
            f"Landmark {unobserved[0] + 1} is missing from every shape, so it cannot be imputed."
        )
    mean = z[is_observed.sum(axis=1).argmax()]
    for _ in range(10):
        shared = is_observed & np.isfinite(mean)
        usable = shared.sum(axis=1) >= 3
        source, target = (np.where(shared, points, np.nan)[usable] for points in (z, mean))
        centre, target_centre = (np.nanmean(points, axis=1, keepdims=True) for points in (source, target))
        similarity = np.nansum((target - target_centre) * (source - centre).conj(), axis=1, keepdims=True)
        similarity /= np.nansum(np.abs(source - centre) ** 2, axis=1, keepdims=True)
        aligned = target_centre + similarity * (z[usable] - centre)
        mean = np.ma.masked_invalid(aligned).mean(axis=0).filled(np.nan)
    if not np.isfinite(mean).all():
        raise FormletsError("The shapes have too few landmarks in common to impute the missing ones.")
    return compute_procrustes_mean(_impute_by_spline(z, (mean - mean.mean()) / mean.std()), options)


@dataclass(frozen=True)
class LandmarkMatcher:
    """Matcher of landmark and semilandmark configurations to the mean configuration `reference`."""

    options: ModelOptions
    reference: np.ndarray
    semilandmarks: Semilandmarks | None = None

    @classmethod
    def learn(cls, shapes: Shapes, options: ModelOptions) -> LandmarkMatcher:
        z = gather_landmarks(shapes)
        _require_complete(z, shapes, options)
        matcher = cls(options, _compute_incomplete_mean(z, options))
        z, mirrored = matcher._complete_landmarks(shapes)
        curve_points = sliding.count_curve_points(shapes, options.curve_points)
        sliders = np.array(options.sliders or [], int).reshape(-1, 3) - 1
        if len(curve_points) or len(sliders):
            curves = sliding.oversample_curves(shapes, curve_points, mirrored)
            layout = sliding.build_layout(z, curves, curve_points, sliders)
            matcher = cls._learn_sliding(z, curves, layout, options)
        elif options.slide or options.slide_by != ModelOptions.slide_by or options.curve_points:
            raise FormletsError(
                "These landmarks have no curves to slide on. List the semilandmarks in `sliders`."
            )
        if options.align == "none":
            return matcher
        mean = matcher.reference[: z.shape[1]]
        # Conjugation turns a mirrored specimen upside down, so only the unmirrored majority is used.
        angles = np.angle(z[~mirrored] @ (mean - mean.mean()).conj())
        rotation = compute_upright_rotation(matcher.reference, angles)
        return replace(matcher, reference=matcher.reference * rotation)

    @classmethod
    def _learn_sliding(
        cls, z: np.ndarray, curves: list[np.ndarray], layout: Semilandmarks, options: ModelOptions
    ) -> LandmarkMatcher:
        points = Specimens(layout, z, curves).points
        centred = points - points.mean(axis=1, keepdims=True)
        typical = points[find_central_row(np.abs(centred) / centred.std(axis=1, keepdims=True))]
        curves = sliding.orient_curves(layout, z, curves, typical)
        layout = sliding.build_layout(z, curves, layout.curve_points, layout.sliders)
        specimens = Specimens(layout, z, curves)
        mean = compute_procrustes_mean(specimens.points, replace(options, reflect=False))
        sizes = specimens.compute_centroid_sizes()
        layout = replace(layout, means=specimens.slide_to_mean(mean, sizes, options.slide_by))
        # geomorph does not rescale specimens after sliding, so their mean size differs slightly from 1.
        size = (specimens.compute_centroid_sizes() / sizes).mean() if len(layout.sliders) else 1
        return cls(options, layout.means[-1] * size / np.linalg.norm(layout.means[-1]), layout)

    @property
    def landmark_count(self) -> int:
        return self.semilandmarks.landmark_count if self.semilandmarks else len(self.reference)

    def _complete_landmarks(self, shapes: Shapes) -> tuple[np.ndarray, np.ndarray]:
        """Return the imputed landmarks, mirrored where allowed and better fitting, and the mirroring mask."""
        z = gather_landmarks(shapes, self.landmark_count)
        _require_complete(z, shapes, self.options)
        mean = self.reference[: z.shape[1]] - self.reference[: z.shape[1]].mean()
        z = _impute_by_spline(z, mean)
        mirrored = detect_mirrored(z, mean, 1) if self.options.reflect else np.zeros(len(z), bool)
        return conjugate_rows(z, mirrored), mirrored

    def match(self, shapes: Shapes) -> MatchedPoints:
        z, mirrored = self._complete_landmarks(shapes)
        origins = None
        sizes = None
        if layout := self.semilandmarks:
            curves = sliding.oversample_curves(shapes, layout.curve_points, mirrored)
            specimens = Specimens(layout, z, sliding.orient_curves(layout, z, curves, layout.means[0]))
            sizes = specimens.compute_centroid_sizes()
            for mean in layout.means[:-1]:
                specimens.slide(mean, sizes, self.options.slide_by == "bending")
            z = specimens.points
            origins = specimens.origins[:, 0]
        return MatchedPoints(z, mirrored, detect_mirrored(z, self.reference), origins, sizes)
