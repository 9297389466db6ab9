"""Elastic matching of individual outlines to an atlas of exemplars that are already in correspondence.

The mean of a heterogeneous population is too blurred to serve as a guide. Each outline is therefore matched
to a blend of the mean and its nearest exemplars, so similar shapes get consistent correspondences at any
distance from the mean.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from formlets.alignment import anchors as anchoring
from formlets.alignment.profile_sets import (
    COARSE,
    COARSE_POINTS,
    FINE,
    FINE_POINTS,
    Curves,
    resample_paths,
    select_min_cost,
    subsample_guides,
)
from formlets.kernels.elastic.forward_backward import match_profiles
from formlets.kernels.elastic.initial_alignment import (
    as_columns,
    blend_guides,
    find_nearest,
    find_rigid_starts,
)
from formlets.kernels.elastic.profiles import STEP, sample_guides
from formlets.kernels.simd import LANES

_SEED_EXEMPLAR_COUNT = 6
"""Number of exemplars, nearest by descriptor, that supply candidate start points in addition to the mean."""
_NEIGHBOUR_COUNT = 12
_COARSE_MEAN_WEIGHT = 0.5
_FINE_MEAN_WEIGHT = 0.8
_KEY_POINTS = 16
_KEY_WEIGHTS = {0: 1, 1: 1, 2: 0.3, 3: 0.3, 6: 0.3, 7: 0.3}
"""Weight of each channel in the nearest-neighbour search over matched curves."""
_CANDIDATE_COUNT = 6
"""Number of start points, with distinct rotations, whose full matches are compared."""
_SINGLE_GUIDE_CANDIDATES = 3
_MAX_MISFIT_RATIO = 2.5
"""A start point is discarded if its rigid misfit exceeds the best one by this factor."""
_MIRROR_COST_RATIO = 0.82


class PoseConstraints(NamedTuple):
    """Maximum rotation (radians) in the start-point search, and whether reflection is allowed."""

    max_rotation: float = math.pi
    reflect: bool = False


class Matches(NamedTuple):
    """Matched curves (mirrored where that fits better), their paths, and the cost of each start point."""

    curves: Curves
    paths: np.ndarray
    costs: np.ndarray


@dataclass(frozen=True)
class Atlas:
    """Exemplars, as superimposed guides whose points correspond.

    Attributes
    ----------
    guides : ndarray of shape (exemplars, channels, points)
    descriptors : ndarray of shape (exemplars, features)
        The exemplars' `Curves.descriptors`.
    handed_mean : ndarray of shape (channels, points)
        Coarse guide of the mean, after mirroring the exemplars of the minority handedness.
    anchor_places : ndarray
        Positions of the anchors on a guide, in turns. Empty if there are no anchors.
    """

    guides: np.ndarray
    descriptors: np.ndarray
    handed_mean: np.ndarray
    anchor_places: np.ndarray

    @functools.cached_property
    def _fine_guides(self) -> np.ndarray:
        """The guides, with their mean appended as the last row."""
        return np.concatenate([self.guides, self.guides.mean(axis=0, keepdims=True)])

    @functools.cached_property
    def _coarse_guides(self) -> np.ndarray:
        return subsample_guides(self._fine_guides)

    @functools.cached_property
    def _key_columns(self) -> np.ndarray:
        return as_columns(_compute_search_keys(self.guides))

    @functools.cached_property
    def _descriptor_columns(self) -> np.ndarray:
        return as_columns(self.descriptors)

    def match(
        self,
        curves: Curves,
        constraints: PoseConstraints,
        anchors: np.ndarray | None,
        leave_out: bool = False,
    ) -> Matches:
        """Find each curve's start, and then its path.

        `anchors` holds positions on the outlines, or NaN. A curve whose anchors are out of order has infinite
        cost. With `leave_out`, `curves` are the exemplars in order, and none is matched to itself.
        """
        find_paths = functools.partial(self._find_coarse_paths, constraints.max_rotation, anchors, leave_out)
        paths, costs = find_paths(curves)
        if constraints.reflect:
            mirrored_paths, mirrored_costs = find_paths(curves.with_mirrored())
            should_mirror = mirrored_costs < costs
            curves = curves.with_mirrored(should_mirror)
            paths[should_mirror] = mirrored_paths[should_mirror]
            costs[should_mirror] = mirrored_costs[should_mirror]
        return Matches(curves, self.refine(curves, paths, anchors, leave_out), costs)

    def refine(
        self, curves: Curves, paths: np.ndarray, anchors: np.ndarray | None = None, leave_out: bool = False
    ) -> np.ndarray:
        """Return the paths after optimisation at the fine level."""
        blend = self._choose_blend(curves, paths, None, leave_out, _FINE_MEAN_WEIGHT)
        guides = blend_guides(self._fine_guides, *blend)
        pins = None
        if anchors is not None:
            targets = anchoring.compute_targets(curves, anchors, self.anchor_places)
            pins = anchoring.build_pins(self.anchor_places, targets, FINE_POINTS)
        return match_profiles(guides, curves.fine, resample_paths(paths, FINE_POINTS), FINE, pins=pins)[0]

    def compute_rotations(self, curves: Curves) -> np.ndarray:
        """Return the angle that rotates each curve onto the mean. The coarse level is accurate enough."""
        paths = self._find_coarse_paths(math.pi, None, False, curves)[0]
        frame = self._fine_guides[-1, :, :: FINE_POINTS // COARSE_POINTS]
        return sample_guides(curves.coarse, paths, frame)[1]

    def _find_coarse_paths(
        self, max_rotation: float, anchors: np.ndarray | None, leave_out: bool, curves: Curves
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the coarse path from each curve's minimum-cost start point, and its cost."""
        guides = self._coarse_guides
        mean_row = len(self.guides)
        seed_count = min(_SEED_EXEMPLAR_COUNT, mean_row)
        seed_indices = find_nearest(self._descriptor_columns, curves.descriptors, seed_count)[0]
        if leave_out:
            seed_indices[seed_indices == np.arange(len(curves))[:, None]] = mean_row
        seed_indices = np.c_[seed_indices, np.full(len(curves), mean_row)]
        rows, guide_rows, paths = propose_paths(guides, curves.coarse, seed_indices, max_rotation)
        pins = None
        if anchors is not None:
            targets = anchoring.compute_targets(curves, anchors, self.anchor_places)[rows]
            is_anchored = np.isfinite(targets[:, 0])
            paths[is_anchored] = anchoring.build_paths(
                self.anchor_places, targets[is_anchored], COARSE_POINTS
            )
            pins = anchoring.build_pins(self.anchor_places, targets, COARSE_POINTS)
        paths = match_profiles(guides, curves.coarse, paths, COARSE, guide_rows, rows, pins)[0]
        blend = self._choose_blend(curves, paths, rows, leave_out, _COARSE_MEAN_WEIGHT)
        guides = blend_guides(guides, *blend)
        paths, costs = match_profiles(guides, curves.coarse, paths, COARSE, None, rows, pins)
        if anchors is not None:
            costs[np.isfinite(anchors[rows, 0]) & ~is_anchored] = np.inf
        best = select_min_cost(rows, costs)
        return paths[best], costs[best]

    def _choose_blend(
        self, curves: Curves, paths: np.ndarray, rows: np.ndarray | None, leave_out: bool, mean_weight: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the guide rows and weights of the exemplars nearest along each path, and of the mean."""
        frame = self._fine_guides[-1, :, :: FINE_POINTS // LANES]
        matched = sample_guides(curves.coarse, paths[:, :: paths.shape[1] // LANES], frame, rows)[0]
        count = min(_NEIGHBOUR_COUNT + 1, len(self.guides))
        neighbours, squared_distances = find_nearest(self._key_columns, _compute_search_keys(matched), count)
        # The weights fall to 0 at the last neighbour, so the blend is continuous when neighbours change.
        weights = np.sqrt(np.maximum(1 - squared_distances / (squared_distances[:, -1:] + 1e-9), 0))
        if leave_out:
            weights[neighbours == (np.arange(len(curves)) if rows is None else rows)[:, None]] = 0
        weights[:, -1] = 0
        weights *= (1 - mean_weight) / np.maximum(weights.sum(axis=1, keepdims=True), 1)
        neighbours[:, -1] = len(self.guides)
        weights[:, -1] = mean_weight
        return neighbours, weights

    def detect_mirrored(self, curves: Curves) -> np.ndarray:
        """Return a mask of the curves whose mirror images match `handed_mean` at a clearly lower cost."""
        profile_sets = (curves.coarse, curves.mirrored_coarse)
        seeds = np.zeros((len(curves), 1), int)
        misfits, mirrored_misfits = (
            find_rigid_starts(self.handed_mean[None], profiles, seeds, COARSE.weights, 1, math.pi)[2][:, 0]
            for profiles in profile_sets
        )
        # The rigid misfit rules out most curves, which avoids their elastic match.
        is_candidate = mirrored_misfits < misfits
        if is_candidate.any():
            costs, mirrored_costs = (
                match_single_guide(self.handed_mean, profiles[is_candidate])[1] for profiles in profile_sets
            )
            is_candidate[is_candidate] = mirrored_costs < _MIRROR_COST_RATIO * costs
        return is_candidate


def _compute_search_keys(guides: np.ndarray) -> np.ndarray:
    weights = np.array([*_KEY_WEIGHTS.values()], np.float32)[:, None]
    keys = guides[:, [*_KEY_WEIGHTS], :: guides.shape[2] // _KEY_POINTS] * weights
    return keys.reshape(len(guides), -1)


def propose_paths(
    guides: np.ndarray,
    profiles: np.ndarray,
    seed_indices: np.ndarray,
    max_rotation: float,
    count: int = _CANDIDATE_COUNT,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the profile row, guide row and initial path of each candidate match of the coarse `profiles`."""
    indices, starts, misfits = find_rigid_starts(
        guides, profiles, seed_indices, COARSE.weights, count, max_rotation
    )
    rows, columns = np.nonzero((indices >= 0) & (misfits <= _MAX_MISFIT_RATIO * (misfits[:, :1] + 0.15)))
    guide_rows = indices[rows, columns]
    # An initial path follows its guide's step lengths, without stretching.
    unstretched = np.cumsum(guides[:, STEP], axis=1, dtype=float) - guides[:, STEP, :1]
    return rows, guide_rows, starts[rows, columns][:, None] + unstretched[guide_rows]


def match_single_guide(
    guide: np.ndarray, profiles: np.ndarray, max_rotation: float = math.pi
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best path of one coarse guide on each coarse profile, and its cost."""
    seeds = np.zeros((len(profiles), 1), int)
    rows, _, paths = propose_paths(guide[None], profiles, seeds, max_rotation, _SINGLE_GUIDE_CANDIDATES)
    paths, costs = match_profiles(guide[None], profiles, paths, COARSE, 0, rows)
    best = select_min_cost(rows, costs)
    return paths[best], costs[best]
