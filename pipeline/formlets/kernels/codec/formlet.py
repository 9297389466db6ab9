"""One formlet acting on vectors of points, with its derivatives.

A *code* is a float64 array of shape (1 + formlets, 6). Row 0 is the embryo: the x and y of its
centre, cosine term and sine term. Each later row is a formlet, with the columns named below.
"""

import math
from typing import Any

import numpy as np

from formlets.kernels.codec.basis import TWIST, Basis
from formlets.kernels.elementary import cos_turns, exp, sin_turns
from formlets.kernels.jit import compile_inline
from formlets.kernels.simd import Vector, fill_like, reduce_min, sqrt

CENTER_X, CENTER_Y, SCALE, GAIN, DIRECTION, CONCENTRATION = range(6)
# An unpacked formlet has the cosine and sine of its direction at these indices.
COS = 4
SIN = 5
COLUMNS = 6

Formlet = tuple[float, float, float, float, float, float, float]


@compile_inline
def unpack_formlet(basis: Basis, code: np.ndarray, k: int) -> Formlet:
    """Return row `k` of `code` as a tuple: centre, 1 / scale, gain, cos θ₀, sin θ₀ and κ."""
    angle = code[k, DIRECTION] if basis.oriented or basis.twisted else 0.0
    return (
        code[k, CENTER_X],
        code[k, CENTER_Y],
        1 / code[k, SCALE],
        code[k, GAIN],
        math.cos(angle),
        math.sin(angle),
        code[k, CONCENTRATION],
    )


@compile_inline
def evaluate_embryo(code: np.ndarray, t: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the embryo's x and y at `t` (in turns), and cos(2πt) and sin(2πt)."""
    cos = cos_turns(t)
    sin = sin_turns(t)
    x = code[0, 0] + code[0, 2] * cos + code[0, 4] * sin
    return x, code[0, 1] + code[0, 3] * cos + code[0, 5] * sin, cos, sin


@compile_inline
def apply_twist(basis: Basis, cos: Any, sin: Any, x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """Map an offset from a formlet's centre to the displacement direction, given cos θ₀ and sin θ₀."""
    if basis.twisted:
        return cos * x - TWIST * sin * y, cos * y + TWIST * sin * x
    return x, y


@compile_inline
def compute_min_squared_u(formlet: Formlet, x: Vector, y: Vector) -> Any:
    """Return the minimum u² over the points."""
    dx = x - formlet[CENTER_X]
    dy = y - formlet[CENTER_Y]
    return reduce_min(dx * dx + dy * dy) * np.float32(formlet[SCALE] ** 2)


@compile_inline
def evaluate_field(basis: Basis, formlet: Formlet, x: Vector, y: Vector) -> Any:
    """Return the formlet's multiplier g at the points, and its partial derivatives.

    Returns
    -------
    dx, dy, g
        The points move by gain · g · (dx, dy), which is their offset from the centre unless it is a twist.
    gx, gy
        The gradient of g.
    by_scale, by_direction, by_concentration
        The derivatives of g with respect to log σ, θ₀ and κ.
    """
    cx, cy, inverse_scale, _, cos, sin, concentration = formlet
    dx = x - cx
    dy = y - cy
    # The epsilon keeps the result finite at the centre. A point there does not move, since dx = dy = 0.
    square = dx * dx + (dy * dy + 1e-30)
    r = sqrt(square)
    g, slope = basis.profile(r * inverse_scale)
    by_direction = by_concentration = fill_like(x, 0)
    if basis.oriented:
        inverse_r = 1 / r
        off_axis = (dx * cos + dy * sin) * inverse_r - 1
        lobe = exp(concentration * off_axis)
        g = g * lobe
        slope = slope * lobe
        by_direction = g * concentration * (dy * cos - dx * sin) * inverse_r
        by_concentration = g * off_axis
        gx = slope * dx + by_direction * dy
        gy = slope * dy - by_direction * dx
    else:
        gx = slope * dx
        gy = slope * dy
    inverse_square = 1 / square
    dx, dy = apply_twist(basis, cos, sin, dx, dy)
    return dx, dy, g, gx * inverse_square, gy * inverse_square, -slope, by_direction, by_concentration


@compile_inline
def apply_formlet(basis: Basis, formlet: Formlet, x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """Return the points warped by `formlet`."""
    dx, dy, g, _, _, _, _, _ = evaluate_field(basis, formlet, x, y)
    factor = formlet[GAIN] * g
    return x + factor * dx, y + factor * dy


@compile_inline
def compute_derivatives(basis: Basis, formlet: Formlet, local_field: Any, vx: Vector, vy: Vector) -> Any:
    """Return the derivatives of v · (warped point) with respect to the centre, log σ, the gain, θ₀ and κ.

    `local_field` is the result of `evaluate_field`. Subtracting the first two from v gives the derivative
    with respect to the input point, which backpropagates v through the formlet.
    """
    dx, dy, g, gx, gy, by_scale, by_direction, by_concentration = local_field
    gain = formlet[GAIN]
    radial = vx * dx + vy * dy
    scaled_radial = gain * radial
    contraction = -gain * g
    vx, vy = apply_twist(basis, formlet[COS], -formlet[SIN], vx, vy)
    return (
        contraction * vx - scaled_radial * gx,
        contraction * vy - scaled_radial * gy,
        scaled_radial * by_scale,
        g * radial,
        scaled_radial * by_direction,
        scaled_radial * by_concentration,
    )


@compile_inline
def flush_to_zero(derivative: Vector) -> Vector:
    """Round tiny derivatives to zero, because their products would be slow denormals."""
    return derivative + 1e-6 - 1e-6
