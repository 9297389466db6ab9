"""Damped least squares on small float32 problems, without allocation.

A problem with n unknowns is a matrix whose first n rows are the Jacobian's columns and whose row n
is the residual. It is padded with zeros to `compute_padded_size(n)` rows.
"""

import math
from typing import Any

import numpy as np

from formlets.kernels.jit import compile_inline, compile_routine
from formlets.kernels.simd import Vector, fill_like, load, reduce_sum


def compute_padded_size(unknown_count: int) -> int:
    """Return the side length of scratch matrices, padded for the residual and for vector overruns."""
    return (unknown_count + 32) // 16 * 16


def allocate_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros aligned to a cache line, because a load that spans two lines is slow."""
    size = math.prod(shape)
    memory = np.zeros(size + 16, np.float32)
    offset = -memory.__array_interface__["data"][0] % 64 // 4
    return memory[offset : offset + size].reshape(shape)


def as_kernel_array(values: Any, dtype: Any) -> np.ndarray:
    """Return a C-contiguous, writeable array of `dtype`. Other arrays would trigger a recompilation."""
    return np.require(values, dtype, ["C", "W"])


@compile_inline
def add_multiples(sums: Any, factors: Any, vector: Vector) -> Any:
    """Return ``sums[i] + factors[i] * vector`` for each of the four sums."""
    a, b, c, d = sums
    return a + factors[0] * vector, b + factors[1] * vector, c + factors[2] * vector, d + factors[3] * vector


@compile_routine
def compute_gram_matrix(rows: np.ndarray, n: int, length: int, out: np.ndarray) -> None:
    """Fill the upper triangle of `out` with JᵀJ, and Jᵀr in column n, from the first `length` residuals."""
    zero = fill_like(load(rows, (0, 0), 8), 0)
    # Tiles of 4 × 3 keep twelve sums in registers.
    for r in range(0, n, 4):
        for c in range(r, n + 1, 3):
            first = second = third = (zero, zero, zero, zero)
            for i in range(0, length, 8):
                row_vectors = (
                    load(rows, (r, i), 8),
                    load(rows, (r + 1, i), 8),
                    load(rows, (r + 2, i), 8),
                    load(rows, (r + 3, i), 8),
                )
                first = add_multiples(first, row_vectors, load(rows, (c, i), 8))
                second = add_multiples(second, row_vectors, load(rows, (c + 1, i), 8))
                third = add_multiples(third, row_vectors, load(rows, (c + 2, i), 8))
            for k in range(4):
                out[r + k, c] = reduce_sum(first[k])
                out[r + k, c + 1] = reduce_sum(second[k])
                out[r + k, c + 2] = reduce_sum(third[k])


@compile_routine
def solve_cholesky(
    normal: np.ndarray, n: int, damping: np.ndarray, factor: np.ndarray, step: np.ndarray
) -> bool:
    """Solve (JᵀJ + diag(damping)) step = Jᵀr. Return False if the matrix is numerically indefinite."""
    for r in range(n):
        for c in range(r, n + 1):
            remainder = normal[r, c] + damping[r] if c == r else normal[r, c]
            for k in range(r):
                remainder -= factor[k, r] * factor[k, c]
            if c == r and not remainder > 0:
                return False
            # The diagonal holds the inverses of the pivots.
            factor[r, c] = np.float32(1) / np.sqrt(remainder) if c == r else remainder * factor[r, r]
    for r in range(n - 1, -1, -1):
        remainder = factor[r, n]
        for c in range(r + 1, n):
            remainder -= factor[r, c] * step[c]
        step[r] = remainder * factor[r, r]
    return True
