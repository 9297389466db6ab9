"""Apply a code's warp, or its exact inverse, to arbitrary points of the plane."""

import numpy as np

from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.formlet import (
    CENTER_X,
    CENTER_Y,
    COS,
    GAIN,
    SIN,
    apply_formlet,
    apply_twist,
    evaluate_field,
    unpack_formlet,
)
from formlets.kernels.jit import compile_kernel
from formlets.kernels.simd import fill_like, load, maximum, reduce_max, select_less, sqrt, store

_LANES = 8
# A formlet multiplies the distance from its centre by less than 4, and by more than 0.
_MIN_RATIO = 0.2
_MAX_RATIO = 1e18


def warp_plane(basis: Basis, code: np.ndarray, xy: np.ndarray, inverse: bool = False) -> np.ndarray:
    """Return points of shape (..., 2) warped by the formlets of `code`, or by their inverse."""
    count = xy.size // 2
    table = np.zeros((2, count + _LANES))
    table[:, :count] = xy.reshape(-1, 2).T
    (_warp_inverse if inverse else _warp_forward)(basis, code, table)
    return table[:, :count].T.reshape(xy.shape)


@compile_kernel
def _warp_forward(basis: Basis, code: np.ndarray, table: np.ndarray) -> None:
    for k in range(1, len(code)):
        formlet = unpack_formlet(basis, code, k)
        for i in range(0, table.shape[1] - _LANES, _LANES):
            x, y = apply_formlet(basis, formlet, load(table, (0, i), _LANES), load(table, (1, i), _LANES))
            store(table, (0, i), x)
            store(table, (1, i), y)


@compile_kernel
def _warp_inverse(basis: Basis, code: np.ndarray, table: np.ndarray) -> None:
    for k in range(len(code) - 1, 0, -1):
        formlet = unpack_formlet(basis, code, k)
        cx = formlet[CENTER_X]
        cy = formlet[CENTER_Y]
        gain = formlet[GAIN]
        for i in range(0, table.shape[1] - _LANES, _LANES):
            x = load(table, (0, i), _LANES) - cx
            y = load(table, (1, i), _LANES) - cy
            # A formlet multiplies a point's offset by a complex q that depends on its input distance, so the
            # only unknown is the ratio s of input to output distance. s · |q| is increasing in s, so a
            # bracketed Newton iteration solves s · |q| = 1.
            s = qx = fill_like(x, 1)
            qy = fill_like(x, 0)
            unit_x, unit_y = apply_twist(basis, formlet[COS], formlet[SIN], qx, qy)
            low = fill_like(x, _MIN_RATIO)
            high = fill_like(x, _MAX_RATIO)
            for _ in range(200):
                _, _, g, gx, gy, _, _, _ = evaluate_field(basis, formlet, cx + s * x, cy + s * y)
                qx = 1 + gain * g * unit_x
                qy = gain * g * unit_y
                modulus = sqrt(qx * qx + qy * qy)
                residual = s * modulus - 1
                error = maximum(residual, -residual)
                if not reduce_max(error) > 1e-15:
                    break
                low = select_less(residual, 0, s, low)
                high = select_less(0, residual, s, high)
                slope = modulus + gain * s * (gx * x + gy * y) * (qx * unit_x + qy * unit_y) / modulus
                newton = s - residual / slope
                bisection = select_less(high, 4 * low, (low + high) * 0.5, 2 * low)
                bracketed = select_less(low, newton, select_less(newton, high, newton, bisection), bisection)
                s = select_less(1e-15, error, bracketed, s)
            store(table, (0, i), cx + s * s * (x * qx + y * qy))
            store(table, (1, i), cy + s * s * (y * qx - x * qy))
