"""Rank candidate formlets by the reduction in squared error at their optimal clipped gain."""

import numpy as np

from formlets.kernels.codec.basis import TAU, Basis
from formlets.kernels.codec.formlet import apply_twist
from formlets.kernels.codec.view import A_RESIDUAL, AX, AY, B_RESIDUAL, BX, BY, X, Y
from formlets.kernels.elementary import cos_turns, exp, sin_turns
from formlets.kernels.jit import compile_inline, compile_kernel
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import (
    LANES,
    fill_like,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    sqrt,
    store,
)

SITE_X, SITE_Y, SITE_SCALE, SITE_DIRECTION, SITE_CONCENTRATION = range(5)
SITE_COLUMNS = 5
_GRADIENT, _CURVATURE = range(2)


def scan_candidates(
    basis: Basis, views: np.ndarray, sites: np.ndarray, scale_factors: np.ndarray, top_k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find each curve's best candidates. A candidate's score does not depend on the other candidates.

    Parameters
    ----------
    views : float32 ndarray of shape (curves, CHANNELS, points)
    sites : float32 ndarray of shape (curves or 1, sites, 5)
        Centre, base scale, direction and concentration. The scan is fastest if nearby sites are adjacent.
    scale_factors : float32 ndarray of shape (levels,)
        Increasing factors. Every site is scored at its base scale times each factor.
    top_k : int
        The number of candidates to return for each curve.

    Returns
    -------
    reductions : float32 ndarray of shape (curves, top_k)
        The reduction in squared error, largest first. Padded with −1 if there are too few candidates.
    index : int64 ndarray of shape (curves, top_k)
        ``site * levels + level``. The lowest index wins ties.
    """
    reductions = np.full((len(views), top_k), -1, np.float32)
    index = np.zeros((len(views), top_k), np.int64)
    scratch = allocate_zeros(SITE_COLUMNS, LANES), allocate_zeros(len(scale_factors), 2, LANES)
    distance_factors = compute_distance_factors(basis, scale_factors)
    _scan_candidates(basis, views, sites, distance_factors, *scratch, reductions, index)
    return reductions, index


def compute_distance_factors(basis: Basis, scale_factors: np.ndarray) -> np.ndarray:
    """Return the factors from a distance in base scales (squared, if smooth) to the polynomial's x + 1."""
    return (2 / (basis.reach * scale_factors.astype(float)) ** (2 if basis.smooth else 1)).astype(np.float32)


@compile_inline
def _accumulate_tile(
    basis: Basis, view: np.ndarray, tile: np.ndarray, distance_factors: np.ndarray, sums: np.ndarray
) -> None:
    """Sum the gradient and curvature over the points, at each scale level, for one site in each lane."""
    x = load(tile, (SITE_X, 0), LANES)
    y = load(tile, (SITE_Y, 0), LANES)
    scale = load(tile, (SITE_SCALE, 0), LANES)
    turns = load(tile, (SITE_DIRECTION, 0), LANES) * (1 / TAU)
    cos = cos_turns(turns)
    sin = sin_turns(turns)
    inverse_square_scale = 1 / (scale * scale)
    for level in range(len(distance_factors)):
        store(sums, (level, _GRADIENT, 0), fill_like(x, 0))
        store(sums, (level, _CURVATURE, 0), fill_like(x, 1e-30))
    for i in range(view.shape[1]):
        dx = view[X, i] - x
        dy = view[Y, i] - y
        square = dx * dx + dy * dy
        if basis.oriented:
            off_axis = (dx * cos + dy * sin) / sqrt(square + 1e-30) - 1
            lobe = exp(load(tile, (SITE_CONCENTRATION, 0), LANES) * off_axis)
            dx = dx * lobe
            dy = dy * lobe
        dx, dy = apply_twist(basis, cos, sin, dx, dy)
        distance = square * inverse_square_scale if basis.smooth else sqrt(square * inverse_square_scale)
        a = dx * view[AX, i] + dy * view[AY, i]
        b = dx * view[BX, i] + dy * view[BY, i]
        gradient = a * view[A_RESIDUAL, i] + b * view[B_RESIDUAL, i]
        curvature = a * a + b * b
        min_distance = reduce_min(distance)
        for level in range(len(distance_factors) - 1, -1, -1):
            # Beyond its reach a candidate adds exactly zero, so skipping it gives bit-identical results.
            if min_distance * distance_factors[level] > np.float32(2.001):
                break
            g = basis.estimate_profile(minimum(distance * distance_factors[level] - 1, 1))
            store(sums, (level, _GRADIENT, 0), load(sums, (level, _GRADIENT, 0), LANES) + g * gradient)
            store(sums, (level, _CURVATURE, 0), load(sums, (level, _CURVATURE, 0), LANES) + g * g * curvature)


@compile_inline
def _insert_top_k(value: float, candidate_index: int, reductions: np.ndarray, index: np.ndarray) -> None:
    """Insert a candidate into the sorted `reductions` and `index`, if it ranks high enough."""
    position = len(reductions)
    while position > 0 and (
        value > reductions[position - 1]
        or (value == reductions[position - 1] and candidate_index < index[position - 1])
    ):
        position -= 1
        if position + 1 < len(reductions):
            reductions[position + 1] = reductions[position]
            index[position + 1] = index[position]
    if position < len(reductions):
        reductions[position] = value
        index[position] = candidate_index


@compile_kernel
def _scan_candidates(
    basis: Basis,
    views: np.ndarray,
    sites: np.ndarray,
    distance_factors: np.ndarray,
    tile: np.ndarray,
    sums: np.ndarray,
    reductions: np.ndarray,
    index: np.ndarray,
) -> None:
    for curve in range(len(views)):
        curve_sites = sites[curve if len(sites) > 1 else 0]
        for first in range(0, len(curve_sites), LANES):
            for lane in range(LANES):
                for column in range(SITE_COLUMNS):
                    tile[column, lane] = curve_sites[min(first + lane, len(curve_sites) - 1), column]
            _accumulate_tile(basis, views[curve], tile, distance_factors, sums)
            for level in range(len(distance_factors)):
                p = load(sums, (level, _GRADIENT, 0), LANES)
                q = load(sums, (level, _CURVATURE, 0), LANES)
                gain = minimum(maximum(p / q, basis.low), basis.high)
                values = gain * (p + p - gain * q)
                if reduce_max(values) >= reductions[curve, reductions.shape[1] - 1]:
                    store(sums, (level, _GRADIENT, 0), values)
                    for lane in range(min(LANES, len(curve_sites) - first)):
                        candidate_index = (first + lane) * len(distance_factors) + level
                        _insert_top_k(
                            sums[level, _GRADIENT, lane], candidate_index, reductions[curve], index[curve]
                        )
