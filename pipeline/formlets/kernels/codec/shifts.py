"""Local shifts: compactly supported warps that map one shape onto another without extreme local expansion.

A shift with centre ζ, radius ρ and vector v moves z to ``z + v · (1 − |z − ζ|² / ρ²)³`` within that radius.
It cannot fold the plane while ``|v| < BOUND · ρ``. A *chain* has a row for each shift, with the columns named
below.
"""

import math
from typing import Any

import numpy as np

from formlets.kernels.jit import compile_inline, compile_kernel
from formlets.kernels.simd import Vector, fill_like, load, maximum, reduce_max, select_less, store

CENTER_X, CENTER_Y, RADIUS, VECTOR_X, VECTOR_Y = range(5)
COLUMNS = 5
BOUND = 25 * math.sqrt(5) / 96
"""The reciprocal of the bump function's maximum slope, which is at distance ρ / √5."""
_LANES = 8
_TILE = 1024
"""The number of points that pass through the whole chain together, so that they stay in the CPU cache."""


@compile_inline
def evaluate_bump(dx: Vector, dy: Vector, inverse_square_radius: Any) -> tuple[Vector, Vector, Vector]:
    """Return the bump function and its gradient at the offsets (dx, dy) from the centre.

    The shift multiplies areas by 1 + v · gradient.
    """
    complement = maximum(1 - (dx * dx + dy * dy) * inverse_square_radius, 0)
    square = complement * complement
    slope = square * (-6 * inverse_square_radius)
    return square * complement, slope * dx, slope * dy


def shift_points(chain: np.ndarray, xy: np.ndarray, inverse: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Apply `chain` or its inverse to points (..., 2). Return the points and their Jacobian determinants."""
    count = xy.size // 2
    table = np.ones((3, -(-count // _LANES) * _LANES))
    table[:2, :count] = xy.reshape(-1, 2).T
    (_shift_inverse if inverse else _shift_forward)(np.ascontiguousarray(chain, float), table)
    return table[:2, :count].T.reshape(xy.shape), table[2, :count].reshape(xy.shape[:-1])


@compile_kernel
def _shift_forward(chain: np.ndarray, table: np.ndarray) -> None:
    for tile in range(0, table.shape[1], _TILE):
        for k in range(len(chain)):
            vx = chain[k, VECTOR_X]
            vy = chain[k, VECTOR_Y]
            inverse_square_radius = 1 / chain[k, RADIUS] ** 2
            for i in range(tile, min(tile + _TILE, table.shape[1]), _LANES):
                x = load(table, (0, i), _LANES)
                y = load(table, (1, i), _LANES)
                fraction, gx, gy = evaluate_bump(
                    x - chain[k, CENTER_X], y - chain[k, CENTER_Y], inverse_square_radius
                )
                store(table, (0, i), x + fraction * vx)
                store(table, (1, i), y + fraction * vy)
                store(table, (2, i), load(table, (2, i), _LANES) * (1 + gx * vx + gy * vy))


@compile_kernel
def _shift_inverse(chain: np.ndarray, table: np.ndarray) -> None:
    for tile in range(0, table.shape[1], _TILE):
        for k in range(len(chain) - 1, -1, -1):
            vx = chain[k, VECTOR_X]
            vy = chain[k, VECTOR_Y]
            inverse_square_radius = 1 / chain[k, RADIUS] ** 2
            for i in range(tile, min(tile + _TILE, table.shape[1]), _LANES):
                dx = load(table, (0, i), _LANES) - chain[k, CENTER_X]
                dy = load(table, (1, i), _LANES) - chain[k, CENTER_Y]
                # A point has moved by an unknown fraction of the vector. That fraction minus the bump at the
                # implied source point is increasing, so a bracketed Newton iteration finds its root.
                fraction = low = fill_like(dx, 0)
                high = slope = fill_like(dx, 1)
                for _ in range(100):
                    height, gx, gy = evaluate_bump(
                        dx - fraction * vx, dy - fraction * vy, inverse_square_radius
                    )
                    residual = fraction - height
                    slope = 1 + gx * vx + gy * vy
                    error = maximum(residual, -residual)
                    if not reduce_max(error) > 1e-14:
                        break
                    low = select_less(residual, 0, fraction, low)
                    high = select_less(0, residual, fraction, high)
                    newton = fraction - residual / slope
                    middle = (low + high) * 0.5
                    bracketed = select_less(newton, low, middle, select_less(high, newton, middle, newton))
                    fraction = select_less(1e-14, error, bracketed, fraction)
                store(table, (0, i), load(table, (0, i), _LANES) - fraction * vx)
                store(table, (1, i), load(table, (1, i), _LANES) - fraction * vy)
                store(table, (2, i), load(table, (2, i), _LANES) / slope)
