"""The elastic distance between two outlines, from their records.

A record is a row of 16-bit integers: the signature, the descriptors of the outline, and the descriptors of
its morphological closing. The distance is a weighted geometric mean of the differences in these three parts,
so no part needs a scale that is learned from a population.
"""

import math
from typing import Any

import numpy as np

from formlets.kernels.features.descriptors import DESCRIPTOR_POINTS, ODD_TERMS, PLAIN_TERMS
from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.linalg import allocate_zeros, as_kernel_array
from formlets.kernels.simd import (
    LANES,
    Vector,
    fill_like,
    from_next_lane,
    from_previous_lane,
    load,
    load_integers,
    maximum,
    minimum,
    reduce_min,
    sqrt,
    store,
)

QUANTISATION_STEP = 1 / 4096
"""The value that the integer 1 represents in a record."""
PAIR_SECONDS = 1.2e-5
"""Estimated time to compute one distance."""
_BAND = 16
"""Width of the warping band: an alignment may deviate from a uniform one by half this many points."""
_PENALTY = 0.5 / QUANTISATION_STEP
"""Cost of changing the deviation by one point."""
_END_COSTS = (_PENALTY * np.abs(np.arange(_BAND) - _BAND // 2)).astype(np.float32)
_INFINITE_COST = 1e30
_PLAIN_COST_WEIGHT = 0.03
"""Weight of the plain cost in the closed cost, so that outlines that differ only in cracks are distinct."""
_SIGNATURE_SCALE = 8.0
"""Makes the signature term about as large as the others, and typical distances about 1."""
_ZERO_TOLERANCE = 1e-3
"""Smaller distances are quantisation error, and are returned as 0."""


def as_integers(values: np.ndarray) -> np.ndarray:
    """Quantise signatures or descriptors to int16, in units of `QUANTISATION_STEP`."""
    return np.rint(values / np.float32(QUANTISATION_STEP)).clip(-32767, 32767).astype(np.int16)


def compute_pair_distances(
    first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray], pairs: np.ndarray
) -> np.ndarray:
    """Return the float32 distance of each pair of rows.

    `first` and `second` each hold signatures, and descriptors of shape (outlines, terms, points). A
    row of `pairs` has an index into each.
    """
    distances = np.empty(len(pairs), np.float32)
    scratch = (
        allocate_zeros(2, PLAIN_TERMS, DESCRIPTOR_POINTS),
        allocate_zeros(2, DESCRIPTOR_POINTS, DESCRIPTOR_POINTS + _BAND),
        allocate_zeros(4, DESCRIPTOR_POINTS),
    )
    records = [as_kernel_array(part, np.int16) for part in (*first, *second)]
    arguments = [*records, as_kernel_array(pairs, np.int64), *scratch, distances]
    _compute_pair_distances(*arguments)
    return distances


def compute_signature_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the matrix of L1 distances between the signatures `first` and `second`."""
    out = np.empty((len(first), len(second)), np.int32)
    _compute_signature_distances(as_kernel_array(first, np.int16), as_kernel_array(second, np.int16), out)
    return out


@compile_inline
def _compute_l1_distance(first: np.ndarray, second: np.ndarray) -> int:
    difference = np.int32(0)
    for column in range(len(first)):
        gap = np.int16(max(first[column], second[column]) - min(first[column], second[column]))
        difference = np.int32(difference + np.uint16(gap))
    return int(difference)


@compile_kernel
def _compute_signature_distances(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> None:
    for column in range(len(second)):
        for row in range(len(first)):
            out[row, column] = _compute_l1_distance(first[row], second[column])


@compile_inline
def _is_lexicographically_greater(first: np.ndarray, second: np.ndarray) -> bool:
    for column in range(len(first)):
        if first[column] != second[column]:
            return bool(first[column] > second[column])
    return False


@compile_inline
def _compute_dot_products(pair: np.ndarray, point: int, start: int, stop: int) -> Vector:
    """Return dot products, over terms start:stop, of `point` of the first outline with all of the second."""
    sums = load(pair, (1, start, 0), DESCRIPTOR_POINTS) * pair[0, start, point]
    for term in range(start + 1, stop):
        sums = sums + load(pair, (1, term, 0), DESCRIPTOR_POINTS) * pair[0, term, point]
    return sums


@compile_routine
def _fill_costs(pair: np.ndarray, terms: int, work: np.ndarray, costs: np.ndarray) -> None:
    """Fill the point-to-point cost matrices of the two outlines, unmirrored and mirrored.

    A row of costs repeats its first values at its end, so that a band may begin anywhere.
    """
    for side in range(2):
        squares = fill_like(load(work, (0, 0), DESCRIPTOR_POINTS), 0.0)
        for term in range(terms):
            values = load(pair, (side, term, 0), DESCRIPTOR_POINTS)
            squares = squares + values * values
        store(work, (side, 0), squares)
    for point in range(DESCRIPTOR_POINTS):
        norms = load(work, (1, 0), DESCRIPTOR_POINTS) + work[0, point]
        store(work, (2, 0), norms - 2 * _compute_dot_products(pair, point, ODD_TERMS, terms))
        store(work, (3, 0), _compute_dot_products(pair, point, 0, ODD_TERMS))
        mirrored_point = -point & (DESCRIPTOR_POINTS - 1)
        for start in range(0, DESCRIPTOR_POINTS, LANES):
            even = load(work, (2, start), LANES)
            odd = load(work, (3, start), LANES)
            plain = sqrt(maximum(even - 2 * odd, 0.0))
            mirrored = sqrt(maximum(even + 2 * odd, 0.0))
            store(costs, (0, point, start), plain)
            store(costs, (1, mirrored_point, start), mirrored)
        store(costs, (0, point, DESCRIPTOR_POINTS), load(costs, (0, point, 0), _BAND))
        store(costs, (1, mirrored_point, DESCRIPTOR_POINTS), load(costs, (1, mirrored_point, 0), _BAND))


@compile_inline
def _take_best_shift(totals: np.ndarray) -> int:
    """Return the shift of minimum cost, and exclude it and its neighbours in `totals` from later calls."""
    min_cost = reduce_min(load(totals, 0, DESCRIPTOR_POINTS))
    shift = 0
    while shift < DESCRIPTOR_POINTS - 1 and totals[shift] != min_cost:
        shift += 1
    for near in range(shift - 3, shift + 4):
        totals[near & (DESCRIPTOR_POINTS - 1)] = _INFINITE_COST
    return shift


@compile_inline
def _find_best_shifts(costs: np.ndarray, totals: np.ndarray) -> Any:
    for shift in range(0, DESCRIPTOR_POINTS, _BAND):
        sums = load(costs, (0, shift), _BAND)
        for point in range(1, DESCRIPTOR_POINTS):
            sums = sums + load(costs, (point, (point + shift) & (DESCRIPTOR_POINTS - 1)), _BAND)
        store(totals, shift, sums)
    best = _take_best_shift(totals)
    return best, _take_best_shift(totals)


@compile_inline
def _advance_alignment(sums: Vector, costs: np.ndarray, point: int, shift: int) -> Vector:
    warped = minimum(from_previous_lane(sums, _INFINITE_COST), from_next_lane(sums, _INFINITE_COST))
    best = minimum(sums, warped + _PENALTY)
    return best + load(costs, (point, (point + shift - _BAND // 2) & (DESCRIPTOR_POINTS - 1)), _BAND)


@compile_routine
def _as_floats(descriptors: np.ndarray, out: np.ndarray) -> None:
    for term in range(len(descriptors)):
        store(out, (term, 0), load_integers(descriptors, (term, 0), DESCRIPTOR_POINTS))


@compile_routine
def _compute_alignment_cost(
    first: np.ndarray, second: np.ndarray, pair: np.ndarray, costs: np.ndarray, work: np.ndarray
) -> float:
    """Return the mean cost of the best monotonic alignment near the two best shifts of each handedness."""
    _as_floats(first, pair[0])
    _as_floats(second, pair[1])
    _fill_costs(pair, len(first), work, costs)
    plain_shifts = _find_best_shifts(costs[0], work[0])
    mirrored_shifts = _find_best_shifts(costs[1], work[0])
    # Each step depends on the previous one, so the four alignments are interleaved to hide latency.
    ends = load(_END_COSTS, 0, _BAND)
    sums = (ends, ends, ends, ends)
    for point in range(DESCRIPTOR_POINTS):
        sums = (
            _advance_alignment(sums[0], costs[0], point, plain_shifts[0]),
            _advance_alignment(sums[1], costs[0], point, plain_shifts[1]),
            _advance_alignment(sums[2], costs[1], point, mirrored_shifts[0]),
            _advance_alignment(sums[3], costs[1], point, mirrored_shifts[1]),
        )
    best = reduce_min(minimum(minimum(sums[0], sums[1]), minimum(sums[2], sums[3])) + ends)
    return best * QUANTISATION_STEP / DESCRIPTOR_POINTS


@compile_kernel
def _compute_pair_distances(
    first_signatures: np.ndarray,
    first_descriptors: np.ndarray,
    second_signatures: np.ndarray,
    second_descriptors: np.ndarray,
    pairs: np.ndarray,
    pair: np.ndarray,
    costs: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> None:
    for index in range(len(pairs)):
        first_signature = first_signatures[pairs[index, 0]]
        second_signature = second_signatures[pairs[index, 1]]
        first = first_descriptors[pairs[index, 0]]
        second = second_descriptors[pairs[index, 1]]
        # The alignment is asymmetric, so ordering the pair by signature makes the distance symmetric.
        if _is_lexicographically_greater(second_signature, first_signature):
            first, second = second, first
        plain = _compute_alignment_cost(first[:PLAIN_TERMS], second[:PLAIN_TERMS], pair, costs, work)
        closed = _compute_alignment_cost(first[PLAIN_TERMS:], second[PLAIN_TERMS:], pair, costs, work)
        closed += _PLAIN_COST_WEIGHT * plain
        l1_distance = _compute_l1_distance(first_signature, second_signature)
        signature_distance = l1_distance * QUANTISATION_STEP / len(first_signature)
        distance = math.sqrt(closed * math.sqrt(plain * signature_distance * _SIGNATURE_SCALE))
        out[index] = distance if distance > _ZERO_TOLERANCE else 0
