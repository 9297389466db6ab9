"""The forward pass of working points through a code, and the backward pass of derivatives, in float32.

Points are processed in blocks of `LANES`. Each formlet skips the blocks that lie beyond its extent.
"""

from typing import NamedTuple

import numpy as np

from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.formlet import (
    apply_formlet,
    compute_derivatives,
    compute_min_squared_u,
    evaluate_embryo,
    evaluate_field,
    flush_to_zero,
    unpack_formlet,
)
from formlets.kernels.codec.view import A_RESIDUAL, AX, AY, BX, BY, CHANNELS, X, Y
from formlets.kernels.jit import compile_inline, compile_routine
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES, fill_like, load, store
from formlets.kernels.sparse import GROUP, SparseProblem, clear_bit_sets, set_bit

DERIVATIVE_CUTOFF = 1.2
"""Derivatives are truncated at this multiple of `Basis.reach`, which only perturbs a step's direction."""


class ForwardPassCache(NamedTuple):
    """Intermediate values of the forward pass that the backward pass needs.

    Attributes
    ----------
    input_points : float32 ndarray of shape (1 + formlets, 2, points)
        The points before each formlet is applied. Blocks beyond its extent are not set.
    min_squared_u : float32 ndarray of shape (1 + formlets, blocks)
        The minimum u² in each block.
    """

    input_points: np.ndarray
    min_squared_u: np.ndarray


def allocate_forward_cache(length: int, points: int) -> ForwardPassCache:
    """Allocate the cache for a code with `length` rows."""
    return ForwardPassCache(allocate_zeros(length, 2, points), allocate_zeros(length, points // LANES))


def count_groups(basis: Basis, formlets: int) -> int:
    """Return the number of groups of unknowns: those of the formlets, and two for embryo and residuals."""
    return -(-basis.width // GROUP) * formlets + 2


@compile_inline
def get_unknown_offset(basis: Basis, code: np.ndarray, k: int) -> int:
    """Return the index of the first unknown of row `k` of `code`."""
    return -(-basis.width // GROUP) * GROUP * ((k or len(code)) - 1)


@compile_routine
def run_forward_pass(
    basis: Basis, code: np.ndarray, t: np.ndarray, cache: ForwardPassCache, out: np.ndarray
) -> None:
    """Write the curve's points at parameters `t` to the first two rows of `out`, and fill `cache`."""
    m = len(t)
    for i in range(0, m, LANES):
        x, y, _, _ = evaluate_embryo(code, load(t, i, LANES))
        store(out, (X, i), x)
        store(out, (Y, i), y)
    for k in range(1, len(code)):
        formlet = unpack_formlet(basis, code, k)
        for i in range(0, m, LANES):
            cache.min_squared_u[k, i // LANES] = compute_min_squared_u(
                formlet, load(out, (X, i), LANES), load(out, (Y, i), LANES)
            )
        for i in range(0, m, LANES):
            if cache.min_squared_u[k, i // LANES] < basis.extent**2:
                x = load(out, (X, i), LANES)
                y = load(out, (Y, i), LANES)
                store(cache.input_points, (k, X, i), x)
                store(cache.input_points, (k, Y, i), y)
                x, y = apply_formlet(basis, formlet, x, y)
                store(out, (X, i), x)
                store(out, (Y, i), y)


@compile_routine
def compute_jacobian(
    basis: Basis,
    code: np.ndarray,
    t: np.ndarray,
    cache: ForwardPassCache,
    view: np.ndarray,
    problem: SparseProblem,
) -> None:
    """Fill `problem` for the whole code in one backward pass, using the view's weight vectors a."""
    rows = problem.jacobian
    embryo = problem.group_count - 2
    clear_bit_sets(problem.support)
    # The derivatives with respect to the embryo's centre are the weights, backpropagated through the code.
    for block in range(rows.shape[1]):
        store(rows, (embryo, block, X, 0), load(view, (AX, LANES * block), LANES))
        store(rows, (embryo, block, Y, 0), load(view, (AY, LANES * block), LANES))
    for k in range(len(code) - 1, 0, -1):
        formlet = unpack_formlet(basis, code, k)
        first = get_unknown_offset(basis, code, k) // GROUP
        for block in range(rows.shape[1]):
            if not cache.min_squared_u[k, block] < (DERIVATIVE_CUTOFF * basis.reach) ** 2:
                continue
            x = load(cache.input_points, (k, X, LANES * block), LANES)
            y = load(cache.input_points, (k, Y, LANES * block), LANES)
            vx = load(rows, (embryo, block, X, 0), LANES)
            vy = load(rows, (embryo, block, Y, 0), LANES)
            columns = compute_derivatives(basis, formlet, evaluate_field(basis, formlet, x, y), vx, vy)
            for column in range(basis.width):
                group = first + column // GROUP
                store(rows, (group, block, column % GROUP, 0), flush_to_zero(columns[column]))
            for group in range(first, first - (-basis.width // GROUP)):
                set_bit(problem.support, group, block)
            store(rows, (embryo, block, X, 0), vx - columns[X])
            store(rows, (embryo, block, Y, 0), vy - columns[Y])
    for block in range(rows.shape[1]):
        _, _, cos, sin = evaluate_embryo(code, load(t, LANES * block, LANES))
        for axis in range(2):
            weight = load(rows, (embryo, block, axis, 0), LANES)
            store(rows, (embryo, block, 2 + axis, 0), cos * weight)
            store(rows, (embryo + 1, block, axis, 0), sin * weight)
            set_bit(problem.support, embryo + axis, block)
        store(rows, (embryo + 1, block, 2, 0), fill_like(cos, 0))
        store(rows, (embryo + 1, block, 3, 0), load(view, (A_RESIDUAL, LANES * block), LANES))


@compile_routine
def propagate_views(
    basis: Basis, code: np.ndarray, cache: ForwardPassCache, depths: np.ndarray, views: np.ndarray
) -> None:
    """Backpropagate ``views[0]`` from the end of the code to the decreasing `depths`, to first order."""
    for d in range(1, len(depths)):
        view = views[d]
        for channel in range(CHANNELS):
            for i in range(0, view.shape[1], LANES):
                store(view, (channel, i), load(views, (d - 1, channel, i), LANES))
        for k in range(depths[d - 1], depths[d], -1):
            formlet = unpack_formlet(basis, code, k)
            for i in range(0, view.shape[1], LANES):
                if not cache.min_squared_u[k, i // LANES] < basis.extent**2:
                    continue
                x = load(cache.input_points, (k, X, i), LANES)
                y = load(cache.input_points, (k, Y, i), LANES)
                local_field = evaluate_field(basis, formlet, x, y)
                store(view, (X, i), x)
                store(view, (Y, i), y)
                for first, second in ((AX, AY), (BX, BY)):
                    vx = load(view, (first, i), LANES)
                    vy = load(view, (second, i), LANES)
                    columns = compute_derivatives(basis, formlet, local_field, vx, vy)
                    store(view, (first, i), vx - columns[X])
                    store(view, (second, i), vy - columns[Y])
