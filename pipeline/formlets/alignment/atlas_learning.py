"""Learn an atlas from a bounded sample of outlines, independently of their order and poses."""

import numpy as np
from scipy.cluster.hierarchy import linkage

from formlets.alignment import anchors as anchoring
from formlets.alignment.arcs import Arcs
from formlets.alignment.atlas import Atlas, PoseConstraints, match_single_guide, propose_paths
from formlets.alignment.procrustes import compute_upright_rotation, find_central_row
from formlets.alignment.profile_sets import (
    COARSE,
    COARSE_POINTS,
    COARSE_SAMPLES,
    FINE_POINTS,
    Curves,
    interpolate_paths,
    make_uniform_positions,
    resample_paths,
    select_min_cost,
    subsample_guides,
)
from formlets.kernels.elastic.forward_backward import match_profiles
from formlets.kernels.elastic.profiles import (
    CHANNELS,
    FIRST_TURNING,
    STEP,
    X,
    Y,
    mirror_profiles,
    rotate_guides,
    sample_guides,
)
from formlets.kernels.geometry.rings import make_subsample_slice

MAX_EXEMPLARS = 512
_REMATCH_ITERATIONS = 3
_HANDEDNESS_SAMPLE_SIZE = 128
_HANDEDNESS_ITERATIONS = 3
_POWER_ITERATIONS = 8
_CURVATURE_DENSITY = 3
"""Increase in point density per radian of turning of the mean, so that chords stay close to the outline."""


def choose_exemplars(arcs: Arcs, max_count: int = MAX_EXEMPLARS) -> np.ndarray:
    """Return the rows of up to `max_count` outlines at evenly spaced ranks of perimeter over radius."""
    z = arcs.interpolate(arcs.find_farthest_positions()[:, None] + make_uniform_positions(COARSE_POINTS))
    complexity = np.abs(z - np.roll(z, 1, axis=1)).sum(axis=1) / z.std(axis=1)
    ranks = np.linspace(0, len(z) - 1, min(len(z), max_count)).round().astype(int)
    return np.argsort(complexity, kind="stable")[ranks]


def learn_atlas(
    curves: Curves, constraints: PoseConstraints, anchors: np.ndarray | None, point_count: int
) -> Atlas:
    """Return an atlas of `curves`, by an initial correspondence followed by leave-one-out rematching.

    `anchors` holds positions on the outlines, without NaN. Each anchor is assigned to one of `point_count`
    equally spaced guide positions.
    """
    guide_positions = np.empty(0)
    if anchors is None:
        if constraints.reflect:
            curves = curves.with_mirrored(_find_handedness(curves, constraints.max_rotation)[0])
        paths = _align_progressively(curves, constraints.max_rotation)
    else:
        guide_positions = anchoring.compute_guide_positions(anchors, point_count)
        if constraints.reflect:
            is_unordered = np.isnan(anchoring.compute_targets(curves, anchors, guide_positions)[:, 0])
            curves = curves.with_mirrored(is_unordered)
        targets = anchoring.compute_targets(curves, anchors, guide_positions)
        is_ordered = np.isfinite(targets[:, 0])
        curves = curves[is_ordered]
        anchors = anchors[is_ordered]
        paths = anchoring.build_paths(guide_positions, targets[is_ordered], FINE_POINTS)

    for _ in range(_REMATCH_ITERATIONS):
        atlas = _build_atlas(curves, paths, guide_positions)
        curves, paths, _ = atlas.match(curves, constraints, anchors, leave_out=True)
    paths = _build_atlas(curves, paths, guide_positions).refine(curves, paths, anchors, leave_out=True)
    if 2 * curves.mirrored.sum() > len(curves):
        curves = curves.with_mirrored()
        paths = -interpolate_paths(paths, -make_uniform_positions(FINE_POINTS))
        guide_positions = -guide_positions % 1
    atlas = _build_atlas(curves, paths, guide_positions)
    if constraints.reflect:
        return atlas
    sample = curves[make_subsample_slice(len(curves), _HANDEDNESS_SAMPLE_SIZE)]
    return Atlas(atlas.guides, atlas.descriptors, _find_handedness(sample, np.pi)[1], guide_positions)


def _build_atlas(curves: Curves, paths: np.ndarray, anchor_positions: np.ndarray) -> Atlas:
    """Superimpose the guides upright. Without anchors, respace the points by arc length and turning."""
    paths = resample_paths(paths, FINE_POINTS)
    if not len(anchor_positions):
        mean = sample_guides(curves.fine, paths)[0].mean(axis=0)
        turning = np.abs(mean[FIRST_TURNING])
        density = 1 + _CURVATURE_DENSITY * (turning + np.roll(turning, -1)) / 2
        lengths = np.append(0, np.cumsum(np.roll(mean[STEP], -1) * density, dtype=float))
        steps = np.linspace(0, 1, len(lengths))
        guide_positions = np.interp(make_uniform_positions(FINE_POINTS), lengths / lengths[-1], steps)
        paths = interpolate_paths(paths, guide_positions)
    frame = sample_guides(curves.fine[:1], paths[:1])[0][0]
    guides, angles = sample_guides(curves.fine, paths, frame)
    mean = guides.mean(axis=0)
    z = mean[X] + 1j * mean[Y]
    # Averaging shrinks the mean. Rescale it, because the guides must have the size of the profiles.
    mean[[X, Y]] = (mean[[X, Y]] - mean[[X, Y]].mean(axis=1, keepdims=True)) / z.std()
    frame = rotate_guides(mean[None], np.angle([compute_upright_rotation(z - z.mean(), -angles)]))[0]
    guides = sample_guides(curves.fine, paths, frame)[0]
    return Atlas(guides, curves.descriptors, subsample_guides(guides.mean(axis=0)[None])[0], anchor_positions)


def _align_progressively(curves: Curves, max_rotation: float) -> np.ndarray:
    """Merge curves along a Ward tree, matching the smaller cluster's mean to the larger's at each merge.

    Returns a coarse path for each curve.
    """
    count = len(curves)
    if count == 1:
        return make_uniform_positions(COARSE_POINTS)[None]
    tree = linkage(curves.descriptors, "ward")
    sizes = np.r_[np.ones(count), tree[:, 3]]
    children = tree[:, :2].astype(int)
    larger, smaller = np.take_along_axis(children, np.argsort(-sizes[children], axis=1, kind="stable"), 1).T
    heights = np.zeros(len(sizes), int)
    for join in range(count - 1):
        heights[count + join] = 1 + heights[children[join]].max()
    layers = [np.flatnonzero(heights[count:] == height) for height in range(1, heights[-1] + 1)]

    means = np.concatenate([curves.coarse, np.empty_like(curves.coarse[1:])])
    links = np.empty((count - 1, COARSE_SAMPLES))
    for joins in layers:
        larger_means = means[larger[joins]]
        smaller_means = means[smaller[joins]]
        links[joins] = _match_means(larger_means, smaller_means, max_rotation)
        matched, angles = sample_guides(smaller_means, links[joins], larger_means)
        fractions = sizes[smaller[joins]] / sizes[count + joins]
        weights = fractions[:, None, None].astype(np.float32)
        joined = larger_means + weights * (matched[:, :CHANNELS] - larger_means)
        means[count + joins] = rotate_guides(joined, -fractions * angles)

    paths = np.tile(make_uniform_positions(COARSE_POINTS), (len(sizes), 1))
    for joins in reversed(layers):
        paths[larger[joins]] = paths[count + joins]
        paths[smaller[joins]] = interpolate_paths(links[joins], paths[count + joins])
    return paths[:count]


def _match_means(larger_means: np.ndarray, smaller_means: np.ndarray, max_rotation: float) -> np.ndarray:
    steps = np.full((len(larger_means), 1, COARSE_SAMPLES), 1 / COARSE_SAMPLES, np.float32)
    guides = subsample_guides(np.concatenate([larger_means, steps], axis=1))
    # The two means may have rotation errors in opposite directions.
    max_rotation = min(1.5 * max_rotation, np.pi)
    rows, _, paths = propose_paths(guides, smaller_means, np.arange(len(larger_means))[:, None], max_rotation)
    for _ in range(2):
        paths, costs = match_profiles(guides, smaller_means, paths, COARSE, rows, rows)
    return resample_paths(paths[select_min_cost(rows, costs)], COARSE_SAMPLES)


def _find_handedness(curves: Curves, max_rotation: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the curves of minority handedness, and the mean after mirroring them.

    Handedness is the sign along the principal direction in which curves differ from their mirror images.
    """
    typical = curves.coarse[[find_central_row(curves.descriptors)]]
    [mean] = sample_guides(typical, make_uniform_positions(COARSE_POINTS)[None])[0]
    profile_sets = (curves.coarse, curves.mirrored_coarse)
    for _ in range(_HANDEDNESS_ITERATIONS):
        direct, reflected = (
            sample_guides(profiles, match_single_guide(mean, profiles, max_rotation)[0], mean)[0]
            for profiles in profile_sets
        )
        differences = ((direct - reflected)[:, :CHANNELS] * COARSE.weights[:, None]).reshape(len(curves), -1)
        direction = (mean[:CHANNELS] * COARSE.weights[:, None]).ravel()
        signs = differences @ direction
        for _ in range(_POWER_ITERATIONS):
            signs = differences @ (np.tanh(signs / (signs.std() + 1e-9)) @ differences)
        should_mirror = signs < 0
        mean = np.where(should_mirror[:, None, None], reflected, direct).mean(axis=0)
    if 2 * should_mirror.sum() <= len(curves):
        return should_mirror, mean
    steps = mean[STEP, ::-1]
    return ~should_mirror, np.vstack([mirror_profiles(mean[None, :CHANNELS])[0], steps])
