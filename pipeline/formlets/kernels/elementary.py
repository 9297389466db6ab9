"""The exponential, sine and cosine of SIMD vectors, accurate to the last few bits.

Each function also accepts NumPy arrays, so one formula runs both in Python and in kernels.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload
from numpy.polynomial import Chebyshev, Polynomial

from formlets.kernels import simd


def register_vector_overload(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register the decorated function as the implementation of `function` inside kernels."""

    def register_body(body: Callable[..., Any]) -> Callable[..., Any]:
        overload(function, strict=False, jit_options={"forceinline": True})(lambda x: body)
        return body

    return register_body


def _build_polynomial(
    taylor: list[float], domain: tuple[float, float], float32_degree: int, float64_degree: int
) -> Any:
    """Return a Chebyshev economisation of `taylor` on `domain`, with one degree for each precision."""
    chebyshev = Polynomial(taylor).convert(kind=Chebyshev, domain=domain)
    return simd.make_polynomial(
        *(chebyshev.cutdeg(n).convert(kind=Polynomial).coef for n in (float32_degree, float64_degree))
    )


_TAU = 2 * math.pi
_LOG2_E = 1 / math.log(2)
_exp2 = _build_polynomial([math.log(2) ** n / math.factorial(n) for n in range(16)], (-0.5, 0.5), 5, 11)
_sine = _build_polynomial(
    [(-1) ** n * _TAU ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(16)], (0, 0.25), 5, 10
)
_cosine = _build_polynomial(
    [(-1) ** n * _TAU ** (2 * n) / math.factorial(2 * n) for n in range(16)], (0, 0.25), 6, 11
)


def exp(x: Any) -> Any:
    """Return exp(x) for x ≤ 0. On vectors the result is clamped to at least 2⁻⁴⁸, to avoid denormals."""
    return np.exp(x)


def sin_turns(x: Any) -> Any:
    """Return sin(2πx)."""
    return np.sin(_TAU * x)


def cos_turns(x: Any) -> Any:
    """Return cos(2πx)."""
    return np.cos(_TAU * x)


def clip_negative(x: Any) -> Any:
    """Return max(x, 0)."""
    return np.maximum(x, 0)


@register_vector_overload(exp)
def _compute_vector_exp(x: Any) -> Any:
    power = simd.maximum(x * _LOG2_E, -48.0)
    integer_part = simd.round_to_integer(power)
    return _exp2(power - integer_part) * simd.build_power_of_two(integer_part)


@register_vector_overload(sin_turns)
def _compute_vector_sin(x: Any) -> Any:
    remainder = x - simd.round_to_integer(x)
    return remainder * _sine(remainder * remainder)


@register_vector_overload(cos_turns)
def _compute_vector_cos(x: Any) -> Any:
    remainder = x - simd.round_to_integer(x)
    return _cosine(remainder * remainder)


@register_vector_overload(clip_negative)
def _clip_negative_vector(x: Any) -> Any:
    return simd.maximum(x, 0.0)
