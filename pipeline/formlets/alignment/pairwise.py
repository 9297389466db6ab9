"""Symmetric elastic matching of two outlines."""

from typing import NamedTuple

import numpy as np

from formlets.alignment.arcs import Arcs
from formlets.alignment.atlas import propose_paths
from formlets.alignment.profile_sets import COARSE, COARSE_POINTS, FINE, Curves, make_uniform_positions
from formlets.kernels.elastic.forward_backward import match_profiles
from formlets.kernels.elastic.profiles import sample_guides
from formlets.kernels.geometry.moments import compute_whitening_matrix
from formlets.kernels.geometry.rings import Rings, as_xy

_POINT_COUNT = 256
_CANDIDATE_COUNT = 12
_ROTATION_COST = 0.02
"""Rotation penalty, which breaks near-ties in favour of the smaller rotation."""


class Pairing(NamedTuple):
    """Corresponding positions on two outlines, in turns. Each array increases by less than one turn."""

    first: np.ndarray
    second: np.ndarray

    def map_to_second(self, positions: np.ndarray) -> np.ndarray:
        """Return the positions on the second outline that correspond to `positions` on the first."""
        return positions + np.interp(positions, self.first, self.second - self.first, period=1)

    @property
    def reversed(self) -> Pairing:
        return Pairing(self.second, self.first)


def build_arcs(*rings: np.ndarray) -> Arcs:
    """Return complex rings, whose y points up, as functions of arc length."""
    return Arcs(Rings.from_arrays([as_xy(ring) for ring in rings]), np.zeros(len(rings), bool))


def pair_outlines(first: np.ndarray, second: np.ndarray) -> Pairing:
    """Return the pairing of two complex rings with arbitrary start points.

    The whitened rings (equal second moments) are also matched, which is exact for an affine copy.
    """
    rings = (first, second)
    whitened_rings = [_whiten_ring(ring) for ring in rings]
    direct_pairing, direct_cost = _pair_from_best_start(*rings)
    whitened_pairing, whitened_cost = _pair_from_best_start(*whitened_rings)
    if direct_cost <= whitened_cost:
        return direct_pairing
    return Pairing(*map(_transfer_positions, whitened_pairing, whitened_rings, rings, strict=True))


def _whiten_ring(ring: np.ndarray) -> np.ndarray:
    xy = as_xy(ring)
    return (xy - xy.mean(axis=0)) @ compute_whitening_matrix(xy) @ [1, 1j]


def compute_vertex_positions(ring: np.ndarray) -> np.ndarray:
    """Return the arc-length position of each vertex of a counter-clockwise complex ring, in turns."""
    lengths = np.cumsum(np.abs(np.roll(ring, -1) - ring))
    return np.append(0, lengths[:-1]) / lengths[-1]


def _transfer_positions(positions: np.ndarray, ring: np.ndarray, transformed_ring: np.ndarray) -> np.ndarray:
    """Map `positions` on `ring` to positions on `transformed_ring`, whose vertices correspond to it."""
    vertex_pairing = Pairing(compute_vertex_positions(ring), compute_vertex_positions(transformed_ring))
    return vertex_pairing.map_to_second(positions)


def _pair_from_best_start(first: np.ndarray, second: np.ndarray) -> tuple[Pairing, float]:
    curves = Curves.from_arcs(build_arcs(first, second))
    guides = sample_guides(curves.fine, np.tile(make_uniform_positions(COARSE_POINTS), (2, 1)))[0]
    other_profiles = np.ascontiguousarray(curves.coarse[::-1])
    rows, _, paths = propose_paths(guides, other_profiles, np.array([[0], [1]]), np.pi, _CANDIDATE_COUNT)
    # Each candidate is matched in both directions, and its cost is the sum.
    paths = np.concatenate([paths, _invert_paths(paths)])
    rows = np.concatenate([rows, 1 - rows])
    for _ in range(3):
        paths, costs = match_profiles(guides, other_profiles, paths, COARSE, rows, rows)
    angles = sample_guides(other_profiles, paths, guides[rows], rows)[1]
    totals = (costs + _ROTATION_COST * (1 - np.cos(angles))).reshape(2, -1).sum(axis=0)
    best = totals.argmin()
    forward = paths[best] if rows[best] == 0 else _invert_paths(paths[[best]])[0]
    return _match_symmetrically(curves, Pairing(make_uniform_positions(COARSE_POINTS), forward)), totals[best]


def _invert_paths(paths: np.ndarray) -> np.ndarray:
    steps = make_uniform_positions(paths.shape[1])
    return np.array([Pairing(path, steps).map_to_second(steps) for path in paths])


def refine_pairing(first: np.ndarray, second: np.ndarray, pairing: Pairing) -> Pairing:
    """Return the pairing of two complex rings, starting from the approximate `pairing`."""
    curves = Curves.from_arcs(build_arcs(first, second))
    profile_pairing = Pairing(pairing.first - curves.starts[0], pairing.second - curves.starts[1])
    return _match_symmetrically(curves, profile_pairing)


def _match_symmetrically(curves: Curves, profile_pairing: Pairing) -> Pairing:
    """Match each curve to the other at the fine level, and return the average of the two pairings."""
    steps = make_uniform_positions(_POINT_COUNT)
    guides = sample_guides(curves.fine, np.tile(steps, (2, 1)))[0]
    paths = np.array([profile_pairing.map_to_second(steps), profile_pairing.reversed.map_to_second(steps)])
    forward, backward = match_profiles(guides, curves.fine, paths, FINE, None, np.array([1, 0]))[0]
    pairings = (Pairing(steps, forward), Pairing(backward, steps))
    # Average the position differences as functions of the midpoint, which is symmetric in the two curves.
    midpoints = make_uniform_positions(2 * _POINT_COUNT)
    differences = np.zeros(len(midpoints))
    for first, second in pairings:
        second = second + np.rint(np.mean(forward - steps) - np.mean(second - first))
        differences += np.interp(midpoints, (first + second) / 2, second - first, period=1) / 2
    starts = curves.starts
    return Pairing(starts[0] + midpoints - differences / 2, starts[1] + midpoints + differences / 2)
