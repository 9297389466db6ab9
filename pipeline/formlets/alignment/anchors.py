"""Anchors: a few landmarks on each outline that must correspond.

An anchor has a position on each outline and a single position on the guides. Both are in turns, and the first
anchor's guide position is 0.
"""

from collections import Counter

import numpy as np

from formlets.alignment.profile_sets import Curves, make_uniform_positions
from formlets.core.errors import FormletsError


def compute_guide_positions(anchors: np.ndarray, point_count: int) -> np.ndarray:
    """Return the anchors' mean positions in their most common order, rounded to `point_count` equal steps."""
    if anchors.shape[1] > point_count // 2:
        raise FormletsError(f"{anchors.shape[1]} anchors need `points` of at least {2 * anchors.shape[1]}.")
    from_first = (anchors - anchors[:, :1]) % 1
    orders = np.argsort(from_first, axis=1, kind="stable")
    counts = Counter(map(tuple, orders.tolist()))
    order = np.array(max(sorted(counts), key=counts.__getitem__))
    mean_positions = from_first[(orders == order).all(axis=1)].mean(axis=0)[order]
    ranks = np.arange(len(order))
    spare_steps = np.maximum.accumulate(np.rint(mean_positions * point_count) - ranks)
    guide_positions = np.empty(len(order))
    guide_positions[order] = (np.minimum(spare_steps, point_count - len(order)) + ranks) / point_count
    return guide_positions


def compute_targets(curves: Curves, anchors: np.ndarray, guide_positions: np.ndarray) -> np.ndarray:
    """Return the anchors' positions on the profiles, increasing from the first. Unordered rows are NaN."""
    positions = np.where(curves.mirrored[:, None], -anchors, anchors) - curves.starts[:, None]
    targets = positions[:, :1] % 1 + (positions - positions[:, :1]) % 1
    is_ordered = (np.diff(targets[:, np.argsort(guide_positions)], axis=1) >= 0).all(axis=1)
    return np.where(is_ordered[:, None], targets, np.nan)


def build_paths(guide_positions: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """Return paths of `count` points, interpolated linearly between consecutive anchors."""
    order = np.argsort(guide_positions)
    closed_targets = np.c_[targets[:, order], targets[:, 0] + 1]
    closed_positions = np.append(guide_positions[order], 1)
    positions = make_uniform_positions(count)
    weights = [np.interp(positions, closed_positions, row) for row in np.eye(len(closed_positions))]
    return np.einsum("sa,ap->sp", closed_targets, weights)


def build_pins(guide_positions: np.ndarray, targets: np.ndarray, point_count: int) -> np.ndarray:
    """Return the pinned position of the path point nearest to each anchor, and NaN for all other points."""
    indices = np.minimum(np.rint(guide_positions * point_count).astype(int), point_count - 1)
    pinned_positions = np.full((len(targets), point_count), np.nan)
    pinned_positions[:, indices] = targets + (indices / point_count - guide_positions)
    return pinned_positions


def snap_to_anchors(paths: np.ndarray, guide_positions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return paths that pass exactly through their anchors. Pins are accurate only to one sample."""
    order = np.argsort(guide_positions)
    indices = np.rint(guide_positions[order] * paths.shape[1]).astype(int)
    snapped = paths.copy()
    for row in np.flatnonzero(np.isfinite(targets[:, 0])):
        current = np.append(paths[row, indices], paths[row, 0] + 1)
        snapped[row] = np.interp(paths[row], current, np.append(targets[row, order], targets[row, 0] + 1))
    return snapped
