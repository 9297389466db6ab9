"""Predict a hidden outline segment from complete shapes.

The visible outline is compared with every shape of the prior at every start point. Kernel ridge regression on
the best matches gives an initial prediction. The outline thus completed is then matched elastically to the
prior's shapes, which gives better examples for a second regression.
"""

import functools
import hashlib

import numpy as np
from scipy import fft, linalg

from formlets.alignment.procrustes import get_main_arcs
from formlets.alignment.profile_sets import FINE, FINE_SAMPLES, make_uniform_positions
from formlets.core.shapes import Shapes
from formlets.generative.fragments import OUTLINE_POINTS, Fragments, resample_curve
from formlets.kernels.elastic.forward_backward import match_profiles
from formlets.kernels.elastic.profiles import (
    TANGENT_X,
    TANGENT_Y,
    X,
    Y,
    compute_profiles,
    mirror_profiles,
    sample_guides,
)
from formlets.kernels.geometry.rings import make_subsample_slice

_STEPS = make_uniform_positions(OUTLINE_POINTS)
"""The position of each point along an outline, as a fraction of its perimeter."""
_MAX_SHAPES = 1000
_STRETCH_FACTORS = (0.8, 1.0, 1.25)
"""Relative fractions of the perimeter that the same part may occupy in another shape."""
_STRETCHED_SHAPES = 400
_CANDIDATE_COUNT = 600
_NEIGHBOUR_COUNT = 300
_ELASTIC_NEIGHBOUR_COUNT = 80
_ELASTIC = FINE._replace(stiffness=5.0)
_RIDGE = 0.03
_MEDIAN_EXAMPLES = 24
_WEIGHT_DECAY_LENGTH = 0.8
"""A visible point's weight decays by a factor of e over this many gap lengths."""
_MIN_WEIGHT = 0.05
_STEP_WEIGHT = 6.0
_OVERLAID_SHAPES = 12
_MAX_SLIDE = 8
_DIRECTION_WEIGHT = 0.1
_LENGTH_TRIALS = 12
_SUPPORT_POWER = 4
"""A shape's weight for a candidate gap length is inversely proportional to this power of its misfit."""
_DETOUR_POWER = 2.0
"""A gap length is penalised by this power of its ratio to the smooth curve's length, because long detours
are rare. This term decides the length if the prior's shapes fit all lengths about equally."""
_MAX_GAP_FRACTION = 0.5
"""Maximum fraction of the perimeter that is assigned to a gap of unknown length."""
_ITERATIONS = 3
_OVERSAMPLING = 3
_ORDER_COST = 0.3
"""Weight of the arc-length difference between two points in the distance by which points are paired."""


class Prior:
    """Complete outlines and their mirror images, used independently of their poses and sizes."""

    def __init__(self, shapes: Shapes) -> None:
        sample = shapes[make_subsample_slice(len(shapes), _MAX_SHAPES)]
        self._outlines = get_main_arcs(sample).interpolate(make_uniform_positions(FINE_SAMPLES))

    def __getstate__(self) -> dict[str, object]:
        return {"_outlines": self._outlines}

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._outlines.tobytes()).hexdigest()

    @functools.cached_property
    def _profiles(self) -> np.ndarray:
        profiles = compute_profiles(self._outlines)
        return np.concatenate([profiles, mirror_profiles(profiles)])

    @functools.cached_property
    def _points(self) -> np.ndarray:
        return self._profiles[:, X] + 1j * self._profiles[:, Y]

    @functools.cached_property
    def _spectra(self) -> tuple[np.ndarray, np.ndarray]:
        """The spectra of the points, and of their squared distances from the centre."""
        points = self._points[:, :: FINE_SAMPLES // OUTLINE_POINTS]
        return fft.fft(points), fft.rfft(np.abs(points) ** 2)

    def _compute_misfits(
        self, ring: np.ndarray, weights: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Compare a counter-clockwise `ring` of `OUTLINE_POINTS` points with shapes `rows` at every start.

        Return the squared Procrustes distances over the weighted points, from 0 to 1, as (shapes, starts).
        """
        spectra, square_spectra = (values[rows] for values in self._spectra)
        weights = weights / weights.sum()
        centred = ring - weights @ ring
        centred /= np.sqrt(weights @ np.abs(centred) ** 2)
        weight_spectrum, ring_spectrum = fft.fft([weights, weights * centred]).conj().astype(np.complex64)
        products = fft.ifft(spectra * ring_spectrum, overwrite_x=True)
        centres = fft.ifft(spectra * weight_spectrum, overwrite_x=True)
        mean_squares = fft.irfft(square_spectra * weight_spectrum[: OUTLINE_POINTS // 2 + 1])
        variances = mean_squares - np.abs(centres) ** 2
        return np.clip(1 - np.abs(products) ** 2 / np.maximum(variances, 1e-6), 1e-5, 1)

    def compute_segment_misfits(self, fragments: Fragments) -> np.ndarray:
        """Superimpose the most similar shapes on counter-clockwise `fragments`, and slide each segment.

        Return each segment's minimum misfit in position and direction, for shapes of unit radius.
        """
        positions = fragments.perimeter * _STEPS
        is_visible = ~fragments.are_hidden(positions)
        ring = fragments.interpolate(positions)
        misfits = self._compute_misfits(ring, 1.0 * is_visible)
        rows = np.argsort(misfits.min(axis=1), kind="stable")[:_OVERLAID_SHAPES]
        visible_indices = np.flatnonzero(is_visible)
        owners = np.searchsorted(fragments.starts, positions[visible_indices], side="right") - 1
        members = owners[:, None] == np.arange(len(fragments.segments))
        members = members / np.maximum(members.sum(axis=0), 1)
        centred = ring[visible_indices] - ring[visible_indices].mean()
        tangents = (np.roll(ring, -1) - np.roll(ring, 1))[visible_indices]
        tangents = tangents / np.maximum(np.abs(tangents), 1e-12)

        shapes = self._points[rows, :: FINE_SAMPLES // OUTLINE_POINTS]
        profiles = self._profiles[rows, :, :: FINE_SAMPLES // OUTLINE_POINTS]
        directions = profiles[:, TANGENT_X] + 1j * profiles[:, TANGENT_Y]
        slides = np.arange(-_MAX_SLIDE, _MAX_SLIDE + 1)
        starts = misfits[rows].argmin(axis=1)
        indices = (starts[:, None, None] + slides[:, None] + visible_indices) % OUTLINE_POINTS
        shape_indices = np.arange(len(rows))[:, None, None]
        points = shapes[shape_indices, indices]
        directions = directions[shape_indices, indices]
        best_slides = np.full((len(rows), len(fragments.segments)), _MAX_SLIDE)
        for _ in range(2):
            matched = np.take_along_axis(points, best_slides[:, None, owners], axis=1)
            centres = matched.mean(axis=2, keepdims=True)
            products = ((matched - centres) @ centred.conj())[..., None]
            rotations = products / np.maximum(np.abs(products), 1e-12)
            scales = np.sqrt(matched.var(axis=2, keepdims=True) / centred.var())
            offsets = points - (centres + rotations * scales * centred)
            turns = directions - rotations * tangents
            costs = (np.abs(offsets) ** 2 + _DIRECTION_WEIGHT * np.abs(turns) ** 2) @ members
            best_slides = costs.argmin(axis=1)
        return costs.min(axis=(0, 1))

    def with_likely_lengths(self, fragments: Fragments) -> Fragments:
        """Return counter-clockwise `fragments` with each unknown gap length estimated from the prior."""
        for gap in np.flatnonzero(fragments.is_estimated).tolist():
            initial_length = fragments.gap_lengths[gap]
            remaining_length = fragments.perimeter - initial_length
            max_length = remaining_length * _MAX_GAP_FRACTION / (1 - _MAX_GAP_FRACTION)
            max_length = min(max_length, 8 * initial_length)
            if max_length <= initial_length or max_length < 2 * remaining_length / OUTLINE_POINTS:
                continue
            lengths = np.geomspace(0.85 * initial_length, max_length, _LENGTH_TRIALS)
            trials = [fragments.with_gap_length(gap, length) for length in lengths]
            misfits = np.array([self._compute_gap_misfits(trial, gap) for trial in trials])
            support = ((misfits.min() / misfits) ** _SUPPORT_POWER).sum(axis=1)
            plausibility = (initial_length / lengths) ** _DETOUR_POWER
            length = np.exp(np.average(np.log(lengths), weights=support * plausibility))
            fragments = fragments.with_gap_length(gap, max(length, initial_length))
        return fragments

    def _compute_gap_misfits(self, fragments: Fragments, gap: int) -> np.ndarray:
        """Return each shape's minimum misfit, weighted towards the segments adjacent to `gap`."""
        start, end = fragments.gaps[gap]
        positions = end + fragments.perimeter * _STEPS
        along = (positions - end) / (fragments.perimeter - (end - start))
        proximity = np.exp(-6 * np.minimum(along, np.abs(1 - along)))
        weights = (proximity + _MIN_WEIGHT) * ~fragments.are_hidden(positions)
        return self._compute_misfits(fragments.interpolate(positions), weights).min(axis=1)

    def predict_gap(self, fragments: Fragments, gap: int, variant_count: int) -> np.ndarray:
        """Return rows of points that span `gap`: the best prediction, then `variant_count` alternatives.

        The fragments must run counter-clockwise.
        """
        query = _Query(fragments, gap)
        rows, paths = self._find_similar_paths(query)
        examples = query.align_rings(self._interpolate_shapes(rows, paths))
        nearest = query.find_nearest(examples, _NEIGHBOUR_COUNT)
        background_rows = np.arange(OUTLINE_POINTS) * 37 % len(self._points)
        background = self._interpolate_shapes(background_rows, _STEPS[:, None] + _STEPS)
        bandwidth = query.compute_bandwidth(query.align_rings(background))
        initial_bridge = query.predict_bridge(examples[nearest], bandwidth)[0]

        # Initialise each shape's elastic match from its best rigid match.
        first_indices = np.sort(np.unique(rows[nearest], return_index=True)[1])[:_ELASTIC_NEIGHBOUR_COUNT]
        rows, paths = rows[nearest[first_indices]], paths[nearest[first_indices]]
        paths = match_profiles(query.build_guide(initial_bridge), self._profiles, paths, _ELASTIC, 0, rows)[0]
        paths[:, query.bridge] = np.linspace(paths[:, 0], paths[:, query.far_end], query.far_end + 1, axis=1)
        matched = query.align_rings(self._interpolate_shapes(rows, paths))
        best, variants = query.predict_bridge(np.concatenate([matched, examples[nearest]]), bandwidth)
        return np.vstack([best, variants[:variant_count]]) * fragments.perimeter + query.origin

    def _find_similar_paths(self, query: _Query) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the shapes, and the paths on them, that best fit the visible points."""
        paths = np.array([query.build_stretched_path(factor) for factor in _STRETCH_FACTORS])
        weights = query.point_weights**2
        candidates = np.arange(len(self._points))
        if len(candidates) > _STRETCHED_SHAPES:
            unstretched = self._compute_misfits(query.ring, weights).min(axis=1)
            candidates = np.sort(np.argpartition(unstretched, _STRETCHED_SHAPES)[:_STRETCHED_SHAPES])
        by_path = []
        for path in paths:
            ring = np.interp(_STEPS, path, query.ring, period=1)
            ring_weights = np.interp(_STEPS, path, weights, period=1)
            by_path.append(self._compute_misfits(ring, ring_weights, candidates))
        misfits = np.array(by_path)
        best = np.sort(np.argpartition(misfits.ravel(), _CANDIDATE_COUNT)[:_CANDIDATE_COUNT])
        factors, rows, starts = np.unravel_index(best, misfits.shape)
        return candidates[rows], paths[factors] + _STEPS[starts, None]

    def _interpolate_shapes(self, rows: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """Return the points of each shape in `rows` along its path."""
        indices = paths * FINE_SAMPLES
        lower_indices = np.floor(indices).astype(int)
        low = self._points[rows[:, None], lower_indices % FINE_SAMPLES]
        high = self._points[rows[:, None], (lower_indices + 1) % FINE_SAMPLES]
        return low + (indices - lower_indices) * (high - low)


class _Query:
    """An outline resampled to `OUTLINE_POINTS` points, beginning at the start of one gap.

    It is centred on the midpoint of that gap's chord, and has a perimeter of 1.
    """

    def __init__(self, fragments: Fragments, gap: int) -> None:
        start, end = fragments.gaps[gap]
        gap_steps = round((end - start) / fragments.perimeter * OUTLINE_POINTS)
        self.far_end = int(np.clip(gap_steps, 2, OUTLINE_POINTS - 7))
        self.bridge = slice(self.far_end + 1)
        positions = np.append(
            np.linspace(start, end, self.far_end, endpoint=False),
            np.linspace(end, start + fragments.perimeter, OUTLINE_POINTS - self.far_end, endpoint=False),
        )
        ring = fragments.interpolate(positions)
        self.origin = (ring[0] + ring[self.far_end]) / 2
        self.ring = (ring - self.origin) / fragments.perimeter

        index = np.arange(OUTLINE_POINTS)
        steps_from_gap = np.minimum(np.abs(index - self.far_end), -index % OUTLINE_POINTS)
        is_visible = ~fragments.are_hidden(positions)
        is_visible[1 : self.far_end] = False
        proximity = np.exp(-steps_from_gap / (_WEIGHT_DECAY_LENGTH * (self.far_end - 1) + 1)) * is_visible
        self.point_weights = proximity + _MIN_WEIGHT * is_visible
        self._step_weights = _STEP_WEIGHT * np.minimum(proximity, np.roll(proximity, -1)) ** 3

    def build_stretched_path(self, factor: float) -> np.ndarray:
        """Return a path that is stretched by `factor` around the gap, and compressed on the opposite side."""
        from_middle = (_STEPS - self.far_end / 2 / OUTLINE_POINTS + 0.5) % 1 - 0.5
        shift = np.sign(from_middle) * np.minimum(np.abs(from_middle), 1.5 * (0.5 - np.abs(from_middle)))
        return _STEPS + (factor - 1) * shift

    def build_guide(self, bridge: np.ndarray) -> np.ndarray:
        """Return the outline completed by `bridge`, as a guide for the elastic matcher."""
        ring = self.ring.copy()
        ring[self.bridge] = resample_curve(bridge, len(bridge))
        dense = np.interp(make_uniform_positions(FINE_SAMPLES), _STEPS, ring, period=1)
        return sample_guides(compute_profiles(dense[None]), _STEPS[None])[0]

    def align_rings(self, rings: np.ndarray) -> np.ndarray:
        """Return `rings` centred on their gaps, and rotated and scaled onto the visible points."""
        centred = rings - (rings[:, :1] + rings[:, self.far_end, None]) / 2
        weights = self.point_weights**2
        similarity = (centred.conj() * self.ring) @ weights / (np.abs(centred) ** 2 @ weights)
        return centred * similarity[:, None]

    def _compute_features(self, rings: np.ndarray) -> np.ndarray:
        """Return the visible points and their differences, with weights that decay away from the gap."""
        points = (rings * self.point_weights)[:, self.point_weights > 0]
        steps = ((np.roll(rings, -1, axis=1) - rings) * self._step_weights)[:, self._step_weights > 0.1]
        return np.ascontiguousarray(np.concatenate([points, steps], axis=1)).view(float)

    def compute_bandwidth(self, examples: np.ndarray) -> float:
        """Return the mean squared distance between the features of two examples."""
        return max(2 * float(self._compute_features(examples).var(axis=0).sum()), 1e-12)

    def find_nearest(self, examples: np.ndarray, count: int) -> np.ndarray:
        """Return the indices of the `count` examples nearest to the visible points, nearest first."""
        offsets = self._compute_features(examples) - self._compute_features(self.ring[None])
        return np.argsort(np.einsum("ij,ij->i", offsets, offsets), kind="stable")[:count]

    def predict_bridge(self, examples: np.ndarray, bandwidth: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the bridge that superimposed examples predict, and its variants, the most likely first."""
        features = self._compute_features(np.vstack([self.ring, examples]))
        products = features @ features.T
        squares = np.maximum(products.diagonal() + products.diagonal()[:, None] - 2 * products, 0)
        kernel = np.exp(-np.sqrt((squares / bandwidth).astype(np.float32)))
        system = kernel[1:, 1:] + np.float32(_RIDGE) * np.eye(len(examples), dtype=np.float32)
        weights = linalg.solve(system, kernel[0, 1:], assume_a="pos", check_finite=False).astype(float)
        weights += (1 - weights.sum()) / len(weights)
        bridges = examples[:, self.bridge]
        mean = weights @ bridges
        # The highest-weighted examples estimate the local variation of real outlines about their mean.
        order = np.argsort(-weights, kind="stable")
        median_weights = np.maximum(weights[order[:_MEDIAN_EXAMPLES]], 0)
        median_weights /= median_weights.sum()
        local_mean = median_weights @ bridges[order[:_MEDIAN_EXAMPLES]]
        variants = self._adjust_endpoints(mean + bridges[order] - local_mean)
        start = self._adjust_endpoints(mean)
        return _compute_median_curve(start, variants[:_MEDIAN_EXAMPLES], median_weights), variants

    def _adjust_endpoints(self, bridges: np.ndarray) -> np.ndarray:
        """Return `bridges` sheared so that their endpoints coincide with those of the gap."""
        fraction = np.linspace(0, 1, self.far_end + 1)
        start_error = self.ring[0] - bridges[..., :1]
        end_error = self.ring[self.far_end] - bridges[..., -1:]
        return bridges + (1 - fraction) * start_error + fraction * end_error


def _compute_median_curve(start: np.ndarray, curves: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the curve that minimises the weighted mean curve distance to `curves`, iterating from `start`.

    Unlike a pointwise mean, it does not shorten limbs whose position varies. All curves are rows of complex
    points, and the endpoints are fixed.
    """
    count = len(start)
    dense = np.array([resample_curve(curve, _OVERSAMPLING * count) for curve in curves])
    lags = np.linspace(0, 1, count)[:, None] - np.linspace(0, 1, _OVERSAMPLING * count)
    median = start
    for _ in range(_ITERATIONS):
        median = resample_curve(median, count)
        offsets = median[:, None] - dense[:, None]
        length = np.abs(np.diff(median)).sum()
        squares = offsets.real**2 + offsets.imag**2 + (_ORDER_COST * length * lags) ** 2
        distances = np.sqrt(squares.min(axis=2).mean(axis=1) + squares.min(axis=1).mean(axis=1))
        # As in Weiszfeld's algorithm, dividing by the distance turns a mean into a median.
        scaled_weights = (weights / (distances + 0.3 * distances.mean() + 1e-12))[:, None]
        sums = (scaled_weights * np.take_along_axis(dense, squares.argmin(axis=2), axis=1)).sum(axis=0)
        totals = np.full(count, scaled_weights.sum())
        nearest_on_median = squares.argmin(axis=1)
        np.add.at(sums, nearest_on_median, scaled_weights * dense / _OVERSAMPLING)
        np.add.at(totals, nearest_on_median, scaled_weights / _OVERSAMPLING)
        median = np.concatenate([start[:1], (sums / totals)[1:-1], start[-1:]])
    return median
