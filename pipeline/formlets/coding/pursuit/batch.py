"""Encode a batch of cleaned rings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from formlets.coding.pursuit.guided import STAGE_THRESHOLDS, GuidedPursuit
from formlets.coding.pursuit.loop import Pursuit, VisiblePursuit
from formlets.coding.pursuit.methods import (
    get_max_formlets,
    get_method,
    get_planned_formlets,
    resolve_settings,
)
from formlets.core.options import MIN_OVERLAP, PLANNED_FORMLETS, CodingOptions
from formlets.kernels.codec.basis import BASES
from formlets.kernels.codec.formlet import COLUMNS
from formlets.kernels.codec.guide import build_guide
from formlets.kernels.codec.trace import trace_curves
from formlets.kernels.geometry.distance import compute_hausdorff_distance, compute_ring_sizes
from formlets.kernels.geometry.normalisation import to_canonical_order, to_plane
from formlets.kernels.geometry.overlap import Areas, compare_areas
from formlets.kernels.geometry.rings import Rings, pad_with_nan

# A circle's perimeter in the code's plane is 0.79, and that of most animals is below 1.7. These thresholds
# select the factor on the method's number of working points.
_PERIMETERS = np.array([1.35, 1.9, 3, 4.5])
_DETAIL_FACTORS = np.array([1, 1.4, 2, 3, 4])
_COMPLEX_PERIMETER = 2.5
_NO_RETRY_OVERLAP = 0.97
"""With a fixed `k`, a guided pursuit that reaches this overlap is not retried with another threshold."""


@dataclass
class Codes:
    """The result of encoding each ring. `codes` and `history` are NaN after the last formlet.

    Attributes
    ----------
    codes, frames, history : ndarray of shape (rings, 1 + k, COLUMNS), (rings, 2, 3) and (rings, k)
    error : ndarray of shape (rings,)
    areas : Areas
        Of each ring and of its code's curve, in the input's units.
    """

    codes: np.ndarray
    frames: np.ndarray
    error: np.ndarray
    history: np.ndarray
    areas: Areas


class _Attempt(NamedTuple):
    """The codes of one pursuit, with their errors. `areas` is measured in the code's plane."""

    codes: np.ndarray
    history: np.ndarray
    error: np.ndarray
    areas: Areas


class BatchEncoder:
    """Encode rings with one pursuit for each level of detail, then with guided pursuits for poor fits.

    Parameters
    ----------
    rings : Rings
    settings : CodingOptions
    hidden : sequence of ndarray
        For each ring, the indices of the vertices that the fit must ignore.
    slack : ndarray of shape (rings,), optional
        As for `Pursuit`.
    """

    def __init__(
        self,
        rings: Rings,
        settings: CodingOptions,
        hidden: Sequence[np.ndarray] = (),
        slack: np.ndarray | None = None,
    ) -> None:
        self._rings = rings
        self._settings = resolve_settings(settings)
        self._slack = np.ones(len(rings)) if slack is None else slack
        self._plane, self._frames = to_plane(rings, settings.frame)
        self._aspect = np.diagonal(self._frames, axis1=1, axis2=2)
        # A long, winding outline needs more working points. The paper's methods do not use this factor.
        self._perimeters = Rings.from_stack(self._plane.resample(1024)).compute_lengths()
        levels = np.searchsorted(_PERIMETERS, self._perimeters) * get_method(settings).rematch
        detail = _DETAIL_FACTORS[levels]
        detail[[i for i, indices in enumerate(hidden) if len(indices)]] = 0
        self._groups = [np.flatnonzero(detail == level) for level in np.unique(detail)]
        self.pursuits = []
        for rows in self._groups:
            arguments = self._plane.take(rows), self._aspect[rows], settings
            if level := detail[rows[0]]:
                self.pursuits.append(Pursuit(*arguments, self._slack[rows], level))
            else:
                visibility_masks = [
                    ~np.isin(ordered @ [1, 1j], rings[i][hidden[i]] @ [1, 1j])
                    for i, ordered in zip(rows.tolist(), to_canonical_order(rings.take(rows)), strict=True)
                ]
                self.pursuits.append(VisiblePursuit(*arguments, np.array(visibility_masks)))

    @property
    def active_pursuits(self) -> list[Pursuit]:
        return [pursuit for pursuit in self.pursuits if not pursuit.is_done]

    def finish(self) -> Codes:
        """Run the remaining steps in this thread, and return the codes."""
        count = len(self._rings)
        codes = np.empty((count, 1 + self.pursuits[0].max_formlets, COLUMNS))
        history = np.empty(codes.shape[:2])
        for rows, pursuit in zip(self._groups, self.pursuits, strict=True):
            pursuit.finish()
            codes[rows] = pursuit.codes
            history[rows] = pursuit.history
        length = max(get_planned_formlets(self._settings), int(_count_formlets(codes).max()))
        codes = codes[:, : 1 + length]
        history = history[:, : 1 + length]
        direct = self._evaluate_codes(np.arange(count), codes, history)

        error = direct.error
        areas = np.array(direct.areas)
        for row in np.flatnonzero(self._needs_guide(direct)).tolist():
            if (guided := self._run_guided_pursuit(row, direct.areas.overlap[row])) is not None:
                length = max(length, int(_count_formlets(guided.codes)[0]))
                codes = pad_with_nan(codes, 1 + length)
                history = pad_with_nan(history, 1 + length)
                codes[row] = guided.codes[0, : 1 + length]
                history[row] = guided.history[0, : 1 + length]
                error[row] = guided.error[0]
                areas[:, [row]] = guided.areas
        input_areas = Areas(*areas * self._aspect.prod(axis=1))
        return Codes(codes, self._frames, error, _interpolate_history(history)[:, 1:], input_areas)

    def _run_guided_pursuit(self, row: int, overlap: float) -> _Attempt | None:
        """Run guided pursuits on one ring, retrying as needed. Return None if none improves on `overlap`."""
        settings = self._settings
        rows = np.array([row])
        ring = self._plane.take(rows)
        aspect = self._aspect[rows]
        stages = build_guide(ring.xy)
        target_overlap = MIN_OVERLAP if settings.k is None else _NO_RETRY_OVERLAP
        best = None
        for threshold in STAGE_THRESHOLDS:
            try:
                pursuit = GuidedPursuit(ring, aspect, settings, self._slack[rows], stages, threshold)
                pursuit.finish()
                attempt = self._evaluate_codes(rows, pursuit.codes, pursuit.history)
            except ValueError:
                # A curve that needs too many points to trace is a failed attempt. The unguided code remains.
                continue
            is_accurate = attempt.error[0] <= (settings.max_error or 0)
            if is_accurate and self._has_overlap(MIN_OVERLAP, rows, attempt)[0]:
                return attempt
            if attempt.areas.overlap[0] > overlap:
                best = attempt
                overlap = attempt.areas.overlap[0]
            if self._has_overlap(target_overlap, rows, attempt)[0]:
                break
        return best

    def _has_overlap(self, overlap: float, rows: np.ndarray, attempt: _Attempt) -> np.ndarray:
        return 1 - attempt.areas.overlap <= (1 - overlap) * self._slack[rows]

    def _evaluate_codes(self, rows: np.ndarray, codes: np.ndarray, history: np.ndarray) -> _Attempt:
        basis = BASES[self._settings.basis]
        _, curves = trace_curves(basis, codes, np.clip(np.nanmin(history, axis=1) / 40, 5e-7, 5e-5))
        # The error is measured on the input ring, with its original first vertex and aspect ratio.
        rings = self._rings.take(rows)
        unit = 1 / compute_ring_sizes(rings)[:, None]
        targets = rings.translate(-self._frames[rows, :, 2]).scale(unit)
        error = compute_hausdorff_distance(targets, curves.scale(self._aspect[rows] * unit))
        return _Attempt(codes, history, error, compare_areas(self._plane.take(rows), curves))

    def _needs_guide(self, direct: _Attempt) -> np.ndarray:
        """Return a mask of the rings for which a guided pursuit is likely to improve the code."""
        settings = self._settings
        if not get_method(settings).rematch or get_max_formlets(settings) <= PLANNED_FORMLETS:
            return np.zeros(len(self._rings), bool)
        is_unfaithful = ~self._has_overlap(MIN_OVERLAP, np.arange(len(self._rings)), direct)
        # The code of a long outline can be faithful and still omit a branch.
        if settings.k is None and not get_method(settings).is_thorough and not settings.max_error:
            return is_unfaithful
        if settings.max_error:
            is_poor_fit = direct.error > settings.max_error
        else:
            is_poor_fit = _count_formlets(direct.codes) > PLANNED_FORMLETS
        return is_unfaithful | (is_poor_fit & (self._perimeters > _COMPLEX_PERIMETER))


def _count_formlets(codes: np.ndarray) -> np.ndarray:
    return np.isfinite(codes[:, 1:, 0]).sum(axis=1)


def _interpolate_history(history: np.ndarray) -> np.ndarray:
    """Interpolate the errors at the formlet counts that a multi-formlet step skipped."""
    is_known = ~np.isnan(history)
    counts = np.arange(history.shape[1])
    for row in np.flatnonzero((is_known[:, 1:] & ~is_known[:, :-1]).any(axis=1)):
        known = is_known[row]
        history[row] = np.interp(counts, counts[known], history[row, known], right=np.nan)
    return history


def strip_padding(code: np.ndarray) -> np.ndarray:
    """Return a code without the NaN rows after its last formlet."""
    return code[: np.count_nonzero(~np.isnan(code[:, 0]))]


def encode_rings(rings: Rings, settings: CodingOptions) -> Codes:
    """Encode simple rings, each with at least 3 points, in this thread."""
    return BatchEncoder(rings, settings).finish()
