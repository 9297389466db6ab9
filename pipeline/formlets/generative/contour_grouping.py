"""Contour grouping: assign the open curves of one image to outlines, in order.

Each link between curve endpoints has log odds from proximity and good continuation. A beam search proposes
closed chains of links that do not self-intersect, and an optional prior rescores each whole chain. An integer
program selects the best set of chains that share no curve. The remaining curves are clutter.
"""

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy import optimize, sparse

from formlets.generative.fragments import (
    Fragments,
    compute_arc_lengths,
    compute_bending,
    compute_end_direction,
    estimate_gap_length,
    resample_curve,
)
from formlets.generative.prior import Prior
from formlets.kernels.geometry.rings import as_xy

MAX_CURVES = 1000
"""Maximum number of curves in one image."""
_CURVE_POINTS = 32
_LINKS_PER_END = 10
_BEAM_WIDTH = 60
_CHAINS_PER_LENGTH = 15
_BEAM_THRESHOLD = 5.0
"""The beam search prunes a chain whose log odds fall this far below 0, or below its best prefix."""
_GAP_LENGTH_RATIO = 0.24
"""Chord length of a typical gap, relative to the length of the adjacent curves."""
_SMOOTH_GAP_FRACTION = 0.65
"""Fraction of gaps that hide no sharp turn."""
_ANGLE_SIGMA = 0.55
_LINK_BONUS = 2.0
_OUTLINE_COST = 1.0
_CROSSING_COST = 4.0
_MIN_VISIBLE = 0.5
"""Minimum fraction of an outline's perimeter that its curves must cover."""
_PRIOR_WEIGHT = 4.0
_NEUTRAL_MISFIT = 0.06
"""A segment with this misfit to the prior's shapes contributes 0 to its chain's score."""
_MIN_MISFIT = 0.005
_RESCORED_PER_CURVE = 30

type _Chain = tuple[int, ...]
"""Nodes in order. Node 2i runs along curve i forwards, and node 2i + 1 backwards."""


def group_curves(curves: Sequence[np.ndarray], prior: Prior | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return for each outline the indices of its curves in order, and a mask of those that run in reverse.

    Each curve has at least 2 distinct complex points.
    """
    coarse = np.array([resample_curve(z, _CURVE_POINTS) for z in curves])
    # The result must not depend on the order of the curves or on their directions.
    is_flipped = np.array([(z[0].real, z[0].imag) > (z[-1].real, z[-1].imag) for z in coarse])
    coarse = np.where(is_flipped[:, None], coarse[:, ::-1], coarse)
    order = np.argsort(coarse.mean(axis=1), kind="stable")
    scene = _Scene(coarse[order])
    # Only a prior can raise a negative score above 0.
    scores = dict(scene.iter_closed_chains(min_score=0 if prior is None else -np.inf))
    if prior is not None:
        best = heapq.nlargest(_RESCORED_PER_CURVE * len(curves), scores, key=scores.__getitem__)
        scores = {chain: scores[chain] + scene.score_with_prior(chain, prior) for chain in best}
    chains = map(np.array, _select_disjoint_chains(scores, len(curves)))
    return [(order[nodes // 2], nodes % 2 != is_flipped[order[nodes // 2]]) for nodes in chains]


def _compute_link_log_odds(nodes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the log odds that each node follows each other node, against random placement."""
    leaving = np.array([compute_end_direction(z, 0) for z in nodes])
    arriving = -leaving[np.arange(len(nodes)) ^ 1]
    typical_gaps = _GAP_LENGTH_RATIO * np.sqrt(lengths[:, None] * lengths)
    chords = (nodes[:, 0] - nodes[:, -1, None]) / typical_gaps
    distances = np.abs(chords)
    # The direction of a very short chord is noise, so bias it towards the curves' tangents.
    chords += 0.05 * (leaving[:, None] + arriving)
    bending = compute_bending(leaving[:, None], chords, arriving)
    smooth = 2 * np.pi / _ANGLE_SIGMA**2 * np.exp(-bending / (2 * _ANGLE_SIGMA**2))
    continuation = np.log(_SMOOTH_GAP_FRACTION * smooth + 1 - _SMOOTH_GAP_FRACTION)
    # Under random placement, a curve's endpoints lie anywhere within about one curve length.
    proximity = -distances - np.log(2 * np.pi * _GAP_LENGTH_RATIO**2 * (distances + 0.5))
    return continuation + proximity + _LINK_BONUS


class _OpenChain(NamedTuple):
    """A chain that is being extended. The sets of curves are bit masks."""

    score: float
    best_score: float
    nodes: _Chain
    curves: int
    crossed_by_curves: int
    crossed_by_gaps: int


class _Scene:
    """The curves of one image, as rows of equally spaced complex points."""

    def __init__(self, curves: np.ndarray) -> None:
        self._nodes = np.stack([curves, curves[:, ::-1]], axis=1).reshape(-1, curves.shape[1])
        self._arcs = np.array([compute_arc_lengths(z) for z in self._nodes])
        self._log_odds = _compute_link_log_odds(self._nodes, self._arcs[:, -1])
        self._successors = np.argsort(-self._log_odds, axis=1, kind="stable")[:, :_LINKS_PER_END].tolist()
        # Exclude the endpoints, because adjacent curves of one outline may overlap slightly there.
        self._tree = shapely.STRtree(shapely.linestrings(as_xy(curves[:, 1:-1])))
        self._crossed_by_curve = [self._find_crossed_curves(z[1:-1]) for z in curves]
        self._crossed_by_gap = functools.cache(self._find_crossed_by_gap)
        self._gap_length = functools.cache(
            lambda node, successor: estimate_gap_length(*self._nodes[[node, successor]])
        )

    def _find_crossed_curves(self, z: np.ndarray) -> int:
        crossed = self._tree.query(shapely.linestrings(as_xy(z)), "intersects")
        return sum(1 << curve for curve in crossed.tolist())

    def _find_crossed_by_gap(self, node: int, successor: int) -> int:
        return self._find_crossed_curves(np.array([self._nodes[node, -1], self._nodes[successor, 0]]))

    def _build_fragments(self, chain: _Chain) -> Fragments:
        gaps = np.array([self._gap_length(*link) for link in itertools.pairwise((*chain, chain[0]))])
        return Fragments([*self._nodes[[*chain]]], [*self._arcs[[*chain]]], gaps, np.ones(len(chain), bool))

    def score_with_prior(self, chain: _Chain, prior: Prior) -> float:
        """Return the prior's term of a chain's score: positive if the chain resembles the prior's shapes."""
        curves = self._build_fragments(chain)
        misfits = prior.compute_segment_misfits(curves.mirror() if curves.signed_area < 0 else curves)
        return float(_PRIOR_WEIGHT * np.log(_NEUTRAL_MISFIT / (misfits + _MIN_MISFIT)).sum())

    def iter_closed_chains(self, min_score: float) -> Iterator[tuple[_Chain, float]]:
        """Yield likely chains and their log odds. Each starts with its lowest curve index, forwards."""
        for first in range(0, len(self._nodes), 2):
            beam = [_OpenChain(0, 0, (first,), 1 << first // 2, self._crossed_by_curve[first // 2], 0)]
            while beam:
                closable = (c for c in beam if self._log_odds[c.nodes[-1], first] > -2 * _BEAM_THRESHOLD)
                closed = ((self._score_extension(chain, first), chain.nodes) for chain in closable)
                for score, nodes in heapq.nlargest(_CHAINS_PER_LENGTH, closed):
                    score -= _OUTLINE_COST
                    if score > min_score and self._build_fragments(nodes).visible_fraction >= _MIN_VISIBLE:
                        yield nodes, score - _CROSSING_COST * self._has_crossing_gaps(nodes)
                extensions = itertools.chain.from_iterable(map(self._iter_extensions, beam))
                beam = heapq.nlargest(_BEAM_WIDTH, extensions)

    def _score_extension(self, chain: _OpenChain, node: int) -> float:
        """Return the log odds of `chain` extended by a link to `node`."""
        curves = chain.curves | 1 << node // 2
        crossed = self._crossed_by_gap(chain.nodes[-1], node) & curves
        crossed |= chain.crossed_by_gaps & curves & ~chain.curves
        link_log_odds = self._log_odds[chain.nodes[-1], node]
        return float(chain.score + link_log_odds - _CROSSING_COST * crossed.bit_count())

    def _iter_extensions(self, chain: _OpenChain) -> Iterator[_OpenChain]:
        for node in self._successors[chain.nodes[-1]]:
            curve = node // 2
            if node <= chain.nodes[0] or (chain.curves | chain.crossed_by_curves) >> curve & 1:
                continue
            if (score := self._score_extension(chain, node)) > chain.best_score - _BEAM_THRESHOLD:
                yield _OpenChain(
                    score,
                    max(score, chain.best_score),
                    (*chain.nodes, node),
                    chain.curves | 1 << curve,
                    chain.crossed_by_curves | self._crossed_by_curve[curve],
                    chain.crossed_by_gaps | self._crossed_by_gap(chain.nodes[-1], node),
                )

    def _has_crossing_gaps(self, chain: _Chain) -> bool:
        """Return whether the chords of a closed chain's gaps cross one another."""
        ends = np.c_[self._nodes[[*chain], -1], np.roll(self._nodes[[*chain], 0], -1)]
        return not shapely.is_simple(shapely.multilinestrings(as_xy(ends)))


def _select_disjoint_chains(scores: dict[_Chain, float], curve_count: int) -> list[_Chain]:
    """Return the chains of the greatest total score that use no curve twice."""
    chains = [chain for chain, score in scores.items() if score > 0]
    if not chains:
        return []
    entries = [(node // 2, column) for column, chain in enumerate(chains) for node in chain]
    curves, columns = np.array(entries).T
    uses = sparse.csr_array((np.ones(len(curves)), (curves, columns)), (curve_count, len(chains)))
    solution = optimize.milp(
        -np.array([scores[chain] for chain in chains]),
        integrality=np.ones(len(chains)),
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(uses, ub=1),
    )
    return [chain for chain, is_selected in zip(chains, solution.x > 0.5, strict=True) if is_selected]
