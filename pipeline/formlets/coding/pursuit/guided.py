"""The pursuit of one branched or coiled outline, along a guide.

A direct fit to such an outline reaches poor local minima: it merges two teeth into one, or collapses a coil.
Later formlets cannot correct that, because none can move one arc of the curve across another. Here the target
advances to the next stage only when the fit is close to it, which avoids those minima.
"""

import numpy as np

from formlets.coding.pursuit.loop import Pursuit, fit_embryos
from formlets.coding.pursuit.methods import (
    PAPER_POINTS,
    Method,
    get_guided_method,
    get_max_formlets,
    round_to_lanes,
)
from formlets.core.options import CodingOptions
from formlets.kernels.codec.guide import Stage
from formlets.kernels.codec.refine import COARSE_MATCH, START, Fits
from formlets.kernels.codec.residuals import DENSITY, MARGIN, build_dense_lines
from formlets.kernels.geometry.rings import Rings

STAGE_THRESHOLDS = (0.55, 0.4, 0.7)
"""For each attempt, the RMS distance below which the stage advances, as a fraction of `Stage.width`."""
_STEPS_PER_STAGE = 3
_POINTS_PER_WIDTH = 2
_POINTS_PER_LENGTH = 120
_MAX_POINTS_FOR_WIDTH = 3072
# The guide must progress at least linearly between these fractions of min(max_formlets, _SCHEDULE_FORMLETS).
_SCHEDULE_START = 0.4
_SCHEDULE_END = 0.75
_SCHEDULE_FORMLETS = 256
_THOROUGH_OVERLAP = 0.95
_THOROUGH_MAX_FORMLETS = 128


class GuidedPursuit(Pursuit):
    """A pursuit whose target is the current stage of a guide. Without `k`, it may use `MAX_FORMLETS`.

    Parameters
    ----------
    ring, aspect, settings, slack
        As for `Pursuit`, for a single ring.
    stages : list of Stage
        The ring's guide.
    threshold : float
        One of `STAGE_THRESHOLDS`. With all but the last, the pursuit stops early if the code is unlikely
        to be faithful even at `max_formlets`.
    """

    def __init__(
        self,
        ring: Rings,
        aspect: np.ndarray,
        settings: CodingOptions,
        slack: np.ndarray,
        stages: list[Stage],
        threshold: float,
    ) -> None:
        self._stages = stages
        self._threshold = threshold
        self._stage_index = 0
        self._count_at_stage_start = 0
        self._stage_lines = build_dense_lines(self._get_stage_ring(), PAPER_POINTS)
        super().__init__(ring, aspect, settings, slack)

    @property
    def method(self) -> Method:
        return get_guided_method(self.settings)

    def _choose_max_formlets(self) -> int:
        return get_max_formlets(self.settings)

    @property
    def _is_last_stage(self) -> bool:
        return self._stage_index == len(self._stages) - 1

    @property
    def _stage(self) -> Stage:
        return self._stages[self._stage_index]

    def _get_stage_ring(self) -> Rings:
        return Rings.from_arrays([self._stage.xy])

    def _fit_embryos(self) -> np.ndarray:
        return fit_embryos(self._get_stage_ring())

    def _count_points(self, formlets: int) -> int:
        density = max(_POINTS_PER_WIDTH / self._stage.width, _POINTS_PER_LENGTH)
        point_count = round_to_lanes(min(self._stage.length * density, _MAX_POINTS_FOR_WIDTH))
        return max(point_count, self.method.count_points(formlets))

    def _get_min_scale(self) -> float:
        return min(super()._get_min_scale(), self._stage.width / 2)

    def _get_target_lines(self, points: int) -> np.ndarray:
        if self._stage_lines.shape[2] != DENSITY * points + 2 * MARGIN:
            self._stage_lines = build_dense_lines(self._get_stage_ring(), points)
        return self._stage_lines

    def _refine_and_prune(self, fallback: Fits | None) -> np.ndarray:
        views = super()._refine_and_prune(fallback)
        while not self._is_last_stage and (self._is_stage_fitted() or self._is_behind_schedule()):
            self._advance_stage()
            views = self._refine(self._fits, COARSE_MATCH, _STEPS_PER_STAGE, self._compute_depths())
        return views

    def _is_stage_fitted(self) -> bool:
        return bool(np.sqrt(self._fits.cost.min()) < self._threshold * self._stage.width)

    def _is_behind_schedule(self) -> bool:
        """Return whether the stage must advance to leave enough formlets for the outline itself."""
        first, *_, last = self._stages
        progress = (self._stage.length - first.length) / (last.length - first.length + 1e-12)
        budget_fraction = (self.count + 1) / (min(self.max_formlets, _SCHEDULE_FORMLETS) + 1)
        return progress <= (budget_fraction - _SCHEDULE_START) / (_SCHEDULE_END - _SCHEDULE_START)

    def _advance_stage(self) -> None:
        """Make the next stage the target, and update each fit's start position on it."""
        fits = self._fits
        old = _compute_points_and_tangents(self._stage_lines[0])
        anchors = old[:, np.round(fits.solver_states[:, START] * old.shape[1]).astype(int) % old.shape[1]]
        self._stage_index += 1
        self._count_at_stage_start = self.count
        points = self._count_points(self.count)
        self._stage_lines = build_dense_lines(self._get_stage_ring(), points)
        differences = _compute_points_and_tangents(self._stage_lines[0])[:, None] - anchors[:, :, None]
        fits.solver_states[:, START] = (differences**2).sum(axis=0).argmin(axis=1) / points
        if fits.t.shape[1] != points:
            self._resample(fits, points)

    def _may_finish(self, fits: Fits, best_rows: np.ndarray) -> np.ndarray:
        return super()._may_finish(fits, best_rows) if self._is_last_stage else np.zeros(len(best_rows), bool)

    def _is_unreachable(self, deficit: np.ndarray) -> np.ndarray:
        is_past_min_count = self.count >= max(_THOROUGH_MAX_FORMLETS, 1.25 * self._count_at_stage_start)
        is_last_attempt = self._threshold == STAGE_THRESHOLDS[-1]
        return super()._is_unreachable(deficit) & (is_past_min_count and not is_last_attempt)

    def _get_max_deficit(self) -> float:
        """Return the maximum overlap deficit. Thorough methods use a stricter one while it costs little."""
        is_cheap = self.method.is_thorough and self.count < _THOROUGH_MAX_FORMLETS
        return 1 - _THOROUGH_OVERLAP if is_cheap else super()._get_max_deficit()


def _compute_points_and_tangents(line: np.ndarray) -> np.ndarray:
    """Return a dense line's working points and their tangents, which distinguish the sides of a branch."""
    indices = np.arange(MARGIN, line.shape[1] - MARGIN, DENSITY)
    tangents = line[:, indices + 2] - line[:, indices - 2]
    return np.concatenate([line[:, indices], 0.03 * tangents / (np.hypot(*tangents) + 1e-20)])
