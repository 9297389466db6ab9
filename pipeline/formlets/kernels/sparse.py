"""Damped least squares on float32 problems in which each unknown affects few of the residuals.

Unknowns form *groups* of `GROUP`, and residuals form *blocks* of `LANES`. The last column of the last group
holds the residuals instead of derivatives. Groups of *trial* unknowns may follow. They are excluded from the
solution, but the factorisation gives the improvement that each would add.

Symmetric matrices store their upper triangle in *tiles* of four groups, with shape (tiles, unknowns, TILE).
Sets of blocks and sets of groups are bit sets.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from formlets.kernels.jit import compile_inline, compile_routine
from formlets.kernels.linalg import add_multiples, allocate_zeros
from formlets.kernels.simd import LANES, count_trailing_zeros, fill_like, load, reduce_four_sums, store

GROUP = 4
TILE = 16


class SparseProblem(NamedTuple):
    """A least-squares problem and its solver's workspace. The caller fills `jacobian` and `support`.

    Attributes
    ----------
    group_count : int
        The number of groups, excluding trials. In the shapes below, `groups` includes the trials.
    jacobian : float32 ndarray of shape (groups, blocks, GROUP, LANES)
        Only the blocks in `support` are read.
    support : int64 ndarray of shape (groups, words)
        The blocks that each group affects. The last group affects all of them.
    gradient, curvature : float32 ndarray of shape (unknowns,)
        Jᵀr and the diagonal of JᵀJ.
    order, sort_keys : int64 ndarray of shape (groups,)
        The groups in elimination order, which the matrices use, and each group's sort key.
    normal, factor : float32 ndarray of shape (tiles, unknowns, TILE)
        JᵀJ and its Cholesky factor.
    group_rows, tile_rows : int64 ndarray of shape (groups or tiles, words)
        The preceding groups whose rows of the factor are nonzero in each group's columns, and in each tile.
    vectors : float32 ndarray of shape (2, unknowns)
        The inverse pivots and the solution, in elimination order.
    """

    group_count: int
    jacobian: np.ndarray
    support: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    order: np.ndarray
    sort_keys: np.ndarray
    normal: np.ndarray
    factor: np.ndarray
    group_rows: np.ndarray
    tile_rows: np.ndarray
    vectors: np.ndarray


def allocate_sparse_problem(groups: int, residual_count: int, trial_count: int = 0) -> SparseProblem:
    """Allocate a problem with `trial_count` trial unknowns. `residual_count` is a multiple of `LANES`."""
    blocks = residual_count // LANES
    total_groups = groups + math.ceil(trial_count / GROUP)
    tiles = math.ceil(total_groups * GROUP / TILE)
    return SparseProblem(
        group_count=groups,
        jacobian=allocate_zeros(total_groups, blocks, GROUP, LANES),
        support=_allocate_bit_sets(total_groups, blocks),
        gradient=allocate_zeros(groups * GROUP),
        curvature=allocate_zeros(groups * GROUP),
        order=np.arange(total_groups),
        sort_keys=np.zeros(groups, np.int64),
        normal=allocate_zeros(tiles, groups * GROUP, TILE),
        factor=allocate_zeros(tiles, groups * GROUP, TILE),
        group_rows=_allocate_bit_sets(total_groups, groups),
        tile_rows=_allocate_bit_sets(tiles, groups),
        vectors=allocate_zeros(2, tiles * TILE),
    )


def _allocate_bit_sets(count: int, bit_count: int) -> np.ndarray:
    return np.zeros((count, math.ceil(bit_count / 64)), np.int64)


@compile_inline
def clear_bit_sets(sets: np.ndarray) -> None:
    for row in range(len(sets)):
        for word in range(sets.shape[1]):
            sets[row, word] = 0


@compile_inline
def set_bit(sets: np.ndarray, row: int, member: int) -> None:
    """Add `member` to the bit set ``sets[row]``."""
    sets[row, member >> 6] |= 1 << (member & 63)


@compile_inline
def _has_bit(sets: np.ndarray, row: int, member: int) -> bool:
    return bool((sets[row, member >> 6] >> (member & 63)) & 1)


@compile_inline
def _has_common_bit(sets: np.ndarray, first: int, second: int) -> bool:
    shared = 0
    for word in range(sets.shape[1]):
        shared |= sets[first, word] & sets[second, word]
    return shared != 0


@compile_routine
def _choose_order(support: np.ndarray, sort_keys: np.ndarray, order: np.ndarray) -> None:
    """Sort groups by support size, to limit fill-in, and then by position, to keep tiles dense."""
    for group in range(len(sort_keys)):
        blocks = 0
        last = 0
        for word in range(support.shape[1]):
            bits = support[group, word]
            while bits:
                last = 64 * word + count_trailing_zeros(bits)
                blocks += 1
                bits &= bits - 1
        sort_keys[group] = int(math.log2(blocks + 1)) * 64 * support.shape[1] + last
        position = group
        while position and sort_keys[order[position - 1]] > sort_keys[group]:
            order[position] = order[position - 1]
            position -= 1
        order[position] = group


@compile_inline
def _compute_dot_products(jacobian: np.ndarray, support: np.ndarray, left: int, row: int, right: int) -> Any:
    """Return the dot products of the left group's unknowns `row` and `row` + 1 with the right group's."""
    zero = fill_like(load(jacobian, (0, 0, 0, 0), 8), 0)
    upper = lower = (zero, zero, zero, zero)
    for word in range(support.shape[1]):
        bits = support[left, word] & support[right, word]
        while bits:
            block = 64 * word + count_trailing_zeros(bits)
            bits &= bits - 1
            for i in range(0, LANES, 8):
                row_vectors = (
                    load(jacobian, (right, block, 0, i), 8),
                    load(jacobian, (right, block, 1, i), 8),
                    load(jacobian, (right, block, 2, i), 8),
                    load(jacobian, (right, block, 3, i), 8),
                )
                upper = add_multiples(upper, row_vectors, load(jacobian, (left, block, row, i), 8))
                lower = add_multiples(lower, row_vectors, load(jacobian, (left, block, row + 1, i), 8))
    return reduce_four_sums(*upper), reduce_four_sums(*lower)


@compile_routine
def build_normal_equations(problem: SparseProblem) -> None:
    """Compute JᵀJ, Jᵀr and the sparsity pattern of the Cholesky factor."""
    support = problem.support
    order = problem.order
    normal = problem.normal
    groups = len(order)
    _choose_order(support, problem.sort_keys, order)
    clear_bit_sets(problem.group_rows)
    clear_bit_sets(problem.tile_rows)
    zero = fill_like(load(normal, (0, 0, 0), GROUP), 0)
    for a in range(problem.group_count):
        for b in range(a // 4 * 4, 4 * len(normal)):
            tile = b // 4
            lane = GROUP * (b % 4)
            overlap = a <= b < groups and _has_common_bit(support, order[a], order[b])
            for row in range(0, GROUP, 2):
                pair = (zero, zero)
                if overlap:
                    pair = _compute_dot_products(problem.jacobian, support, order[a], row, order[b])
                store(normal, (tile, GROUP * a + row, lane), pair[0])
                store(normal, (tile, GROUP * a + row + 1, lane), pair[1])
            if a <= b < groups and (overlap or a == b or _has_common_bit(problem.group_rows, a, b)):
                set_bit(problem.tile_rows, tile, a)
                if a < b:
                    set_bit(problem.group_rows, b, a)
    last = GROUP * problem.group_count - 1
    for row in range(last):
        unknown = GROUP * order[row // GROUP] + row % GROUP
        problem.gradient[unknown] = normal[last // TILE, row, last % TILE]
        problem.curvature[unknown] = normal[row // TILE, row, row % TILE]


@compile_inline
def _subtract_preceding_rows(problem: SparseProblem, group: int, tile: int) -> None:
    """Set a group's rows of the factor in one tile to those of JᵀJ minus the preceding rows' updates."""
    factor = problem.factor
    first_row = GROUP * group
    diagonal_tile = first_row // TILE
    lane = first_row % TILE
    sums = (
        load(problem.normal, (tile, first_row, 0), TILE),
        load(problem.normal, (tile, first_row + 1, 0), TILE),
        load(problem.normal, (tile, first_row + 2, 0), TILE),
        load(problem.normal, (tile, first_row + 3, 0), TILE),
    )
    for word in range(problem.group_rows.shape[1]):
        bits = problem.group_rows[group, word] & problem.tile_rows[tile, word]
        while bits:
            first = GROUP * (64 * word + count_trailing_zeros(bits))
            bits &= bits - 1
            for offset in range(GROUP):
                row = first + offset
                multipliers = (
                    factor[diagonal_tile, row, lane],
                    factor[diagonal_tile, row, lane + 1],
                    factor[diagonal_tile, row, lane + 2],
                    factor[diagonal_tile, row, lane + 3],
                )
                sums = add_multiples(sums, multipliers, -load(factor, (tile, row, 0), TILE))
    for offset in range(GROUP):
        store(factor, (tile, first_row + offset, 0), sums[offset])


@compile_routine
def factorize_problem(problem: SparseProblem, damping: np.ndarray, right_side: np.ndarray) -> bool:
    """Factorise JᵀJ + diag(damping) and forward-substitute. Return False if it is numerically indefinite."""
    factor = problem.factor
    last = GROUP * problem.group_count - 1
    for row in range(last):
        unknown = GROUP * problem.order[row // GROUP] + row % GROUP
        problem.normal[last // TILE, row, last % TILE] = right_side[unknown]
    for group in range(problem.group_count):
        first_row = GROUP * group
        diagonal_tile = first_row // TILE
        for tile in range(diagonal_tile, len(factor)):
            if _has_bit(problem.tile_rows, tile, group):
                _subtract_preceding_rows(problem, group, tile)
        for row in range(first_row, min(first_row + GROUP, last)):
            lane = row % TILE
            pivot = factor[diagonal_tile, row, lane] + damping[GROUP * problem.order[group] + row - first_row]
            if not pivot > 0:
                return False
            inverse = np.float32(1) / np.sqrt(pivot)
            problem.vectors[0, row] = inverse
            # The diagonal tile is updated last, because the other tiles read their multipliers from it.
            for tile in range(len(factor) - 1, diagonal_tile - 1, -1):
                if _has_bit(problem.tile_rows, tile, group):
                    values = load(factor, (tile, row, 0), TILE) * inverse
                    for next_row in range(row + 1, first_row + GROUP):
                        multiplier = factor[diagonal_tile, row, next_row % TILE] * inverse
                        updated = load(factor, (tile, next_row, 0), TILE) - multiplier * values
                        store(factor, (tile, next_row, 0), updated)
                    store(factor, (tile, row, 0), values)
    return True


@compile_routine
def project_trials(problem: SparseProblem, gradient: np.ndarray, projected_norms: np.ndarray) -> None:
    """Project each trial's Jacobian column onto those of the other unknowns, using the factorisation.

    `gradient` receives the column's dot product with the residuals that remain after the solution.
    `projected_norms` receives the squared norm of the projection. Both are indexed by unknown.
    """
    factor = problem.factor
    last = GROUP * problem.group_count - 1
    for tile in range(last // TILE, len(factor)):
        squares = fill_like(load(factor, (0, 0, 0), TILE), 0)
        for row in range(last):
            if _has_bit(problem.tile_rows, tile, row // GROUP):
                values = load(factor, (tile, row, 0), TILE)
                squares += values * values
        store(projected_norms, TILE * tile, squares)
        store(gradient, TILE * tile, load(factor, (tile, last, 0), TILE))


@compile_routine
def solve_triangular(problem: SparseProblem, step: np.ndarray) -> None:
    """Back-substitute into `step`. Its entries for trial unknowns, if any, are inputs that are held fixed."""
    order = problem.order
    factor = problem.factor
    solution = problem.vectors[1]
    last = GROUP * problem.group_count - 1
    for unknown in range(len(solution)):
        solution[unknown] = step[unknown] if last < unknown < len(step) else 0
    solution[last] = -1
    zero = fill_like(load(solution, 0, 8), 0)
    for group in range(problem.group_count - 1, -1, -1):
        first_row = GROUP * group
        diagonal_tile = first_row // TILE
        sums = (zero, zero, zero, zero)
        for tile in range(len(factor) - 1, diagonal_tile, -1):
            if _has_bit(problem.tile_rows, tile, group):
                for i in range(0, TILE, 8):
                    row_vectors = (
                        load(factor, (tile, first_row, i), 8),
                        load(factor, (tile, first_row + 1, i), 8),
                        load(factor, (tile, first_row + 2, i), 8),
                        load(factor, (tile, first_row + 3, i), 8),
                    )
                    sums = add_multiples(sums, row_vectors, load(solution, TILE * tile + i, 8))
        store(step, GROUP * order[group], reduce_four_sums(*sums))
        for row in range(min(first_row + GROUP, last) - 1, first_row - 1, -1):
            unknown = GROUP * order[group] + row - first_row
            partial_sum = step[unknown]
            for column in range(TILE * (diagonal_tile + 1) - 1, row, -1):
                partial_sum += factor[diagonal_tile, row, column % TILE] * solution[column]
            solution[row] = step[unknown] = -partial_sum * problem.vectors[0, row]
