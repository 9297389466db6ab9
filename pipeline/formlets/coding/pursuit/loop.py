"""The pursuit loop: add formlets step by step to a batch of outlines."""

import itertools

import numpy as np

from formlets.coding.pursuit.methods import (
    PAPER_POINTS,
    Method,
    can_run_entirely_on_gpu,
    get_max_formlets,
    get_method,
    get_planned_formlets,
    resolve_settings,
    round_to_lanes,
)
from formlets.core.options import MIN_OVERLAP, CodingOptions
from formlets.kernels.codec.basis import BASES, TAU
from formlets.kernels.codec.candidates import Dictionary, propose_candidates
from formlets.kernels.codec.descent import optimise_candidates
from formlets.kernels.codec.extension import extend_fits
from formlets.kernels.codec.formlet import COLUMNS, GAIN
from formlets.kernels.codec.levenberg_marquardt import Limits
from formlets.kernels.codec.refine import COARSE_MATCH, FINE_MATCH, Fits, refine_fits
from formlets.kernels.codec.residuals import DENSITY, MARGIN, MatchOptions, build_dense_lines
from formlets.kernels.codec.spacing import resample_parameters
from formlets.kernels.codec.trace import evaluate_curves, trace_curves
from formlets.kernels.codec.view import AX, CHANNELS, X, Y, build_fixed_views
from formlets.kernels.geometry.distance import (
    compute_hausdorff_distance,
    compute_ring_sizes,
    estimate_max_hausdorff_distance,
)
from formlets.kernels.geometry.overlap import compare_areas
from formlets.kernels.geometry.rings import Rings

_MAX_UNGUIDED_FORMLETS = 64


class Pursuit:
    """The state of a pursuit between two searches. Each outline's code is independent of the others.

    A code ends at the planned number of formlets, or earlier if it reaches `max_error` and is faithful.
    Without `k`, an unfaithful code is extended for as long as it can still become faithful.

    A step is ``advance(search())``. A caller that scans the dictionary itself passes the best candidates
    for `views` to `advance`.

    Parameters
    ----------
    rings : Rings
        The targets, in the code's plane.
    aspect : ndarray of shape (rings, 2)
        The factors on x and y that restore each ring's aspect ratio.
    settings : CodingOptions
    slack : ndarray of shape (rings,)
        A factor on each ring's allowed overlap deficit (1 − overlap), for rings that belong to one shape.
    detail : float
        A factor on the method's number of working points.

    Attributes
    ----------
    max_formlets : int
        The maximum code length.
    views : float32 ndarray of shape (views, CHANNELS, points)
        The input of the next search. It is empty once the pursuit is done.
    codes : float64 ndarray of shape (rings, 1 + k, COLUMNS)
        Finished codes, NaN after the last formlet.
    history : float64 ndarray of shape (rings, 1 + k)
        The estimated error at each formlet count. It is NaN at the counts that a step skipped.
    """

    def __init__(
        self, rings: Rings, aspect: np.ndarray, settings: CodingOptions, slack: np.ndarray, detail: float = 1
    ) -> None:
        self.settings = resolve_settings(settings)
        self._planned_formlets = get_planned_formlets(settings)
        self.max_formlets = self._choose_max_formlets()
        self.basis = BASES[settings.basis]
        self.codes = np.full((len(rings), 1 + self.max_formlets, COLUMNS), np.nan)
        self.history = np.full(self.codes.shape[:2], np.nan)
        self._rings = rings
        self._slack = slack
        self._detail = detail
        self._aspect = aspect / compute_ring_sizes(rings.scale(aspect))[:, None]
        self._targets: dict[int, np.ndarray] = {}
        # `_refine_and_prune` resamples the fits to their method's number of points.
        self._fits = Fits.from_embryos(self._fit_embryos(), PAPER_POINTS)
        self._finish_step()

    @property
    def count(self) -> int:
        """The number of formlets in each unfinished code."""
        return self._fits.codes.shape[1] - 1

    @property
    def method(self) -> Method:
        return get_method(self.settings, self.count)

    @property
    def is_done(self) -> bool:
        return not len(self._fits)

    @property
    def dictionary(self) -> Dictionary | None:
        grid = self.method.grid
        scales = self.method.scales
        return Dictionary(self.basis, grid, scales, self.settings.device) if grid and scales else None

    def finish(self) -> None:
        """Run the remaining steps in this thread."""
        while not self.is_done:
            if can_run_entirely_on_gpu(self.settings):
                self._advance_on_gpu()
            else:
                self.advance(self.search())

    @property
    def stride(self) -> int:
        """The number of formlets that the next step adds."""
        stop = self._planned_formlets if self.count < self._planned_formlets else self.max_formlets
        return min(self.method.compute_stride(self.count), stop - self.count)

    @property
    def top_k(self) -> int:
        """The number of candidates that the next step needs for each view."""
        return self.method.count_candidates(self.stride)

    def search(self) -> np.ndarray:
        """Return the best candidates for each view, of shape (views, top_k, COLUMNS)."""
        if (dictionary := self.dictionary) is not None:
            return dictionary.build_formlets(dictionary.scan(self.views, self.top_k)[1])
        sites = self.method.count_sites(self.stride)
        return propose_candidates(
            self.basis, self.views, self.count, sites, self.top_k, self.method.descents, self._get_min_scale()
        )

    def advance(self, candidates: np.ndarray) -> None:
        """Optimise `candidates`, add the best to each code, and update `views` for the next search."""
        method = self.method
        fits = self._fits
        limits = self._get_limits(fits)
        optimised = np.ascontiguousarray(candidates[:, : max(method.descents, 1)])
        steps = method.descent_steps if method.descents else 0
        reductions = optimise_candidates(
            self.basis, self.views, optimised, limits, steps, method.xtol, method.ftol
        )
        if not method.rematch:
            fits.extend(optimised[np.arange(len(fits)), reductions.argmax(axis=1), None])
            self._finish_step()
            return
        candidates = np.concatenate([optimised, candidates[:, optimised.shape[1] :]], axis=1)
        depths = self._compute_depths()
        self._fits, fallback = extend_fits(
            self.basis, fits, self.views, candidates, depths, limits, self.stride, method.branches
        )
        self._finish_step(fallback)

    def _get_min_scale(self) -> float:
        return 0.8 / max(self.count, 32)

    def _advance_on_gpu(self) -> None:
        """Run all steps on the GPU until the number of working points changes."""
        dictionary = self.dictionary
        ring_indices = self._fits.ring_indices
        points = self._fits.t.shape[1]
        assert dictionary is not None
        steps = sum(self._count_points(count) == points for count in range(self.count, self.max_formlets))
        targets = self._get_target_polygons(ring_indices, points)
        gain_fraction = self._get_limits(self._fits).gain_fraction
        indices, gains, errors = dictionary.get_shard()[1].run_pursuit(
            self.views, targets, self._aspect[ring_indices], gain_fraction, steps
        )
        formlets = dictionary.build_formlets(indices)
        formlets[..., GAIN] = gains
        stops = np.flatnonzero(self._is_near_max_error(errors[:, :-1]).any(axis=0)) + 1
        for start, stop in itertools.pairwise([0, *stops, steps]):
            fits = self._fits
            rows = np.searchsorted(ring_indices, self._fits.ring_indices)
            counts = slice(self.count + 1, self.count + 1 + stop - start)
            self.history[fits.ring_indices, counts] = errors[rows, start:stop]
            fits.extend(formlets[rows, start:stop])
            if stop == steps:
                self._finish_step()
            else:
                self._fits = fits.take(self._remove_finished(fits, np.arange(len(fits))))
            if self.is_done:
                return

    def _choose_max_formlets(self) -> int:
        return min(max(self._planned_formlets, _MAX_UNGUIDED_FORMLETS), get_max_formlets(self.settings))

    def _fit_embryos(self) -> np.ndarray:
        return fit_embryos(self._rings)

    def _count_points(self, formlets: int) -> int:
        return self.method.count_points(formlets, self._detail)

    def _get_limits(self, fits: Fits) -> Limits:
        # The working points cannot resolve a formlet much narrower than their spacing. At its gain bound a
        # formlet is nearly singular, and joint refinement would exploit that to collapse narrow necks.
        return Limits(gain_fraction=0.98 if self.method.rematch else 0.999, min_scale=1 / fits.t.shape[1])

    def _compute_depths(self) -> np.ndarray:
        """Return the formlet counts after which the next formlet may be inserted, in decreasing order."""
        return np.linspace(self.count, 0, min(self.method.depths, self.count + 1)).round().astype(np.int64)

    def _get_dense_lines(self, points: int) -> np.ndarray:
        if points not in self._targets:
            self._targets = {points: build_dense_lines(self._rings, points)}
        return self._targets[points]

    def _get_target_lines(self, points: int) -> np.ndarray:
        """Return the dense lines to which the fits are currently matched."""
        return self._get_dense_lines(points)

    def _resample(self, fits: Fits, points: int) -> None:
        if not self.method.rematch:
            fits.t = Fits.from_embryos(fits.codes[:, 0], points).t
            return
        fits.t = resample_parameters(*trace_curves(self.basis, fits.codes, 1e-3), fits.t[:, 0], points)

    def _refine(
        self, fits: Fits, match_options: MatchOptions, steps: int, depths: np.ndarray | None = None
    ) -> np.ndarray:
        """Run `steps` joint steps, and return the views, of shape (fits, depths, CHANNELS, points)."""
        lines = self._get_target_lines(fits.t.shape[1])
        if self.method.rematch:
            depths = np.array([self.count]) if depths is None else depths
            return refine_fits(self.basis, fits, lines, self._get_limits(fits), match_options, steps, depths)
        curves = evaluate_curves(self.basis, fits.codes, fits.t).transpose(0, 2, 1)
        return build_fixed_views(curves, lines[fits.ring_indices, :, MARGIN:-MARGIN:DENSITY])[:, None]

    def _refine_and_prune(self, fallback: Fits | None) -> np.ndarray:
        """Refine the new codes, prune each outline's fits to the beam width, and return their views.

        A fit whose cost exceeds `rollback_factor` times its cost before extension restarts from `fallback`.
        """
        views = self._take_steps(self._fits)
        is_worse = fallback is not None and self._fits.cost > self.method.rollback_factor * fallback.cost
        if fallback is not None and np.any(is_worse):
            worse_rows = np.flatnonzero(is_worse)
            fallback = fallback.take(worse_rows)
            views[worse_rows] = self._take_steps(fallback)
            self._fits.put(worse_rows, fallback)
        if len(beam_rows := _select_best_fits(self._fits, self.method.beam)) < len(self._fits):
            self._fits = self._fits.take(beam_rows)
            views = views[beam_rows]
        return views

    def _take_steps(self, fits: Fits) -> np.ndarray:
        if fits.t.shape[1] != self._count_points(self.count):
            self._resample(fits, self._count_points(self.count))
        return self._refine(fits, COARSE_MATCH, self.method.joint_steps, self._compute_depths())

    def _finish_step(self, fallback: Fits | None = None) -> None:
        """Refine the new codes, remove those that are finished, and set `views` for the others."""
        views = self._refine_and_prune(fallback)
        fits = self._fits
        best_rows = _select_best_fits(fits, 1)
        ring_indices = fits.ring_indices[best_rows]
        self.history[ring_indices, self.count] = self._estimate_error(ring_indices, views[best_rows, 0])
        active_rows = self._remove_finished(fits, best_rows)
        if len(active_rows) < len(fits):
            self._fits = fits.take(active_rows)
            views = views[active_rows]
        self.views = views.reshape(-1, CHANNELS, views.shape[-1])

    def _is_near_max_error(self, errors: np.ndarray) -> np.ndarray:
        """Return a mask of the `errors` that the final steps could reduce to `max_error`."""
        return errors <= self.method.max_final_improvement * (self.settings.max_error or -1)

    def _remove_finished(self, fits: Fits, best_rows: np.ndarray) -> np.ndarray:
        """Finalise the best fits that are long or accurate enough. Return the rows of the other outlines."""
        if self.count < self.max_formlets:
            best_rows = best_rows[self._may_finish(fits, best_rows)]
        if not len(best_rows):
            return np.arange(len(fits))
        return np.flatnonzero(~np.isin(fits.ring_indices, self._finalise_fits(fits.take(best_rows))))

    def _finalise_fits(self, fits: Fits) -> np.ndarray:
        """Run the final steps, store the codes that need no more formlets, and return their ring indices."""
        steps = self.method.final_steps
        count = self.count
        if steps:
            self._resample(fits, round_to_lanes(1.5 * self._count_points(count)))
            self._refine(fits, COARSE_MATCH, steps // 2)
            self._resample(fits, fits.t.shape[1])
        views = self._refine(fits, FINE_MATCH, steps - steps // 2)
        finished = np.arange(len(fits))
        if count < self.max_formlets:
            finished = finished[self._is_finished(fits)]
        ring_indices = fits.ring_indices[finished]
        self.codes[ring_indices, : count + 1] = fits.codes[finished]
        self.history[ring_indices, count] = self._estimate_error(ring_indices, views[finished, 0])
        return ring_indices

    def _may_finish(self, fits: Fits, best_rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `best_rows` that are worth finalising before `max_formlets` is reached."""
        if self.count < self._planned_formlets:
            return self._is_near_max_error(self.history[fits.ring_indices[best_rows], self.count])
        if self.count == self._planned_formlets:
            return np.ones(len(best_rows), bool)
        curves = Rings.from_stack(evaluate_curves(self.basis, fits.codes[best_rows], fits.t[best_rows]))
        deficit = self._compute_deficit(fits.ring_indices[best_rows], curves)
        # The final steps reduce the deficit by about 10%.
        return (deficit <= 1.15 * self._get_max_deficit()) | self._is_unreachable(deficit)

    def _is_finished(self, fits: Fits) -> np.ndarray:
        """Return a mask of the finalised fits that get no more formlets."""
        curves = trace_curves(self.basis, fits.codes, min((self.settings.max_error or 1) / 30, 5e-5))[1]
        deficit = self._compute_deficit(fits.ring_indices, curves)
        if self.count >= self._planned_formlets:
            return (deficit <= self._get_max_deficit()) | self._is_unreachable(deficit)
        aspect = self._aspect[fits.ring_indices]
        targets = self._rings.take(fits.ring_indices).scale(aspect)
        errors = estimate_max_hausdorff_distance(targets, curves.scale(aspect))
        # The paper's methods stop on the error alone.
        is_faithful = (deficit <= 1 - MIN_OVERLAP) | (not self.method.rematch)
        return (errors <= (self.settings.max_error or 0)) & is_faithful

    def _get_max_deficit(self) -> float:
        """Return the maximum overlap deficit at the planned length. Longer codes get a 5% safety margin."""
        return (1 - MIN_OVERLAP) * (1 if self.count == self._planned_formlets else 0.95)

    def _is_unreachable(self, deficit: np.ndarray) -> np.ndarray:
        """Return a mask of the fits that stay unfaithful at `max_formlets` if deficit falls as 1 / count."""
        return deficit * self.count > (1 - MIN_OVERLAP) * self.max_formlets

    def _compute_deficit(self, ring_indices: np.ndarray, curves: Rings) -> np.ndarray:
        return (1 - compare_areas(self._rings.take(ring_indices), curves).overlap) / self._slack[ring_indices]

    def _estimate_error(self, ring_indices: np.ndarray, views: np.ndarray) -> np.ndarray:
        """Return the error between the polygons of the working points and of twice as many target points."""
        points = views.shape[-1]
        aspect = self._aspect[ring_indices, None]
        model = Rings.from_stack(views[:, X : Y + 1].transpose(0, 2, 1) * aspect)
        target = Rings.from_stack(self._get_target_polygons(ring_indices, points).transpose(0, 2, 1) * aspect)
        return compute_hausdorff_distance(target, model, points)

    def _get_target_polygons(self, ring_indices: np.ndarray, points: int) -> np.ndarray:
        return self._get_dense_lines(points)[ring_indices, :, MARGIN:-MARGIN:2]


class VisiblePursuit(Pursuit):
    """The paper's occlusion experiment: the working points are the rings' vertices, masked by `visible`."""

    def __init__(
        self, rings: Rings, aspect: np.ndarray, settings: CodingOptions, visible: np.ndarray
    ) -> None:
        self._target_points = rings.xy.reshape(*visible.shape, 2)
        self._visible = visible
        super().__init__(rings, aspect, settings, np.ones(len(rings)))

    def _fit_embryos(self) -> np.ndarray:
        return fit_visible_embryos(self._target_points, self._visible)

    def _count_points(self, formlets: int) -> int:
        return int(self._visible.shape[1])

    def _advance_on_gpu(self) -> None:
        """Run a single step, because the GPU loop does not support hidden points."""
        self.advance(self.search())

    def _refine(
        self, fits: Fits, match_options: MatchOptions, steps: int, depths: np.ndarray | None = None
    ) -> np.ndarray:
        curves = evaluate_curves(self.basis, fits.codes, fits.t).transpose(0, 2, 1)
        views = build_fixed_views(curves, self._target_points[fits.ring_indices].transpose(0, 2, 1))
        views[:, AX:] *= self._visible[fits.ring_indices, None]
        return views[:, None]


def _select_best_fits(fits: Fits, max_count: int) -> np.ndarray:
    """Return the rows of each outline's `max_count` lowest-cost fits."""
    order = np.lexsort((fits.cost, fits.ring_indices))
    ring_indices = fits.ring_indices[order]
    return order[np.arange(len(order)) - np.searchsorted(ring_indices, ring_indices) < max_count]


def fit_embryos(rings: Rings) -> np.ndarray:
    """Fit ellipses to counter-clockwise rings, and return their centre, cosine and sine as (rings, 3, 2).

    For a thin, winding ring the ellipse may be degenerate or clockwise, which no warp can correct. It is
    then widened to a quarter of the ring's area.
    """
    z = rings.resample(PAPER_POINTS).view(complex)[..., 0]
    circle = np.exp(1j * TAU * np.arange(PAPER_POINTS) / PAPER_POINTS)
    forward = (z * circle.conj()).mean(axis=1)
    backward = (z * circle).mean(axis=1)
    area = (z.conj() * np.roll(z, -1, axis=1)).imag.sum(axis=1) / 2
    major = np.maximum(np.abs(forward) + np.abs(backward), 1e-2)
    minor = np.maximum(np.abs(forward) - np.abs(backward), np.clip(area / (2 * TAU * major), 1e-4, major))
    forward = np.exp(1j * np.angle(forward)) * (major + minor) / 2
    backward = np.exp(1j * np.angle(backward)) * (major - minor) / 2
    terms = np.stack([z.mean(axis=1), forward + backward, 1j * (forward - backward)], axis=1)
    return terms.view(float).reshape(-1, 3, 2)


def fit_visible_embryos(targets: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Fit ellipses (rings, 3, 2) to the `visible` subset of equally spaced `targets` (rings, points, 2)."""
    angles = TAU * np.arange(targets.shape[1]) / targets.shape[1]
    design = np.c_[np.ones_like(angles), np.cos(angles), np.sin(angles)] * visible[..., None]
    return np.asarray(np.linalg.pinv(design) @ np.where(visible[..., None], targets, 0))
