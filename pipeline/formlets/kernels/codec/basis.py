"""The formlet bases, each declared once for NumPy and for kernels.

A formlet with centre ζ, scale σ and relative gain a moves z to ``z + a · G(u) · (z − ζ)``,
where ``u = |z − ζ| / σ``. A *twist* rotates that displacement by 90° and multiplies it by `TWIST`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import (
    NativeValue,
    models,
    overload_attribute,
    overload_method,
    register_jitable,
    register_model,
    unbox,
)

from formlets.kernels import simd
from formlets.kernels.elementary import clip_negative, cos_turns, exp, sin_turns

TAU = 2 * math.pi
TWIST = 1.8
"""With the Gabor profile and gain bounds, a twist folds the plane from a factor of 1.834."""
register_formula = register_jitable(forceinline=True)


@register_formula
def _evaluate_gabor(u: Any) -> tuple[Any, Any]:
    square = u * u
    envelope = exp(-square)
    value = sin_turns(u) / u * envelope
    return value, TAU * cos_turns(u) * envelope - value * (1 + 2 * square)


@register_formula
def _evaluate_gaussian(u: Any) -> tuple[Any, Any]:
    square = u * u
    value = TAU * exp(-square)
    return value, -2 * square * value


@register_formula
def _evaluate_spline(u: Any) -> tuple[Any, Any]:
    complement = clip_negative(1 - u)
    return complement * complement, -2 * u * complement


@dataclass(frozen=True)
class Basis:
    """A family of formlets. Inside a kernel its attributes are compile-time constants.

    Attributes
    ----------
    profile
        Maps u > 0 to G(u) and to its derivative with respect to log u, ``u · G′(u)``.
    low, high
        The open bounds on the relative gain, inside which the plane cannot fold.
    gain_is_length
        Whether the paper's gain α is ``a · σ`` rather than a.
    smooth
        Whether G is smooth in u², so that the scan needs no square root.
    reach, degree
        The scan approximates G by a polynomial of this degree that is zero from u = reach.
    extent
        The u beyond which the displacement is negligible for fitting.
    stretch
        The scale at which a formlet is about as wide as a Gabor formlet of scale 1.
    oriented
        Whether G is multiplied by ``exp(κ (cos(θ − θ₀) − 1))``.
    twisted
        Whether a formlet may be a twist. The direction θ₀ is π/2 for a twist and 0 for a radial formlet.
    """

    name: str
    profile: Callable[[Any], tuple[Any, Any]]
    low: float
    high: float
    gain_is_length: bool
    smooth: bool
    reach: float
    degree: int
    extent: float
    stretch: float = 1.0
    oriented: bool = False
    twisted: bool = False

    @property
    def width(self) -> int:
        """The number of parameters of one formlet."""
        return 6 if self.oriented else 4

    @functools.cached_property
    def approximation_coefficients(self) -> np.ndarray:
        """P in G ≈ (1 − x) · P(x), lowest power first. x runs from −1 at the centre to 1 at the reach.

        It is the least-squares fit to the displacement u · G(u).
        """
        fraction = (np.arange(1024) + 0.5) / 1024
        u = fraction * self.reach
        x = 2 * (fraction**2 if self.smooth else fraction) - 1
        terms = x[:, None] ** np.arange(self.degree) * (u * (1 - x))[:, None]
        return np.linalg.lstsq(terms, self.profile(u)[0] * u, rcond=None)[0].astype(np.float32)

    def estimate_profile(self, x: simd.Vector) -> simd.Vector:
        """Return the polynomial approximation of G, which is exactly 0 at the reach."""
        return (1 - x) * np.polynomial.polynomial.polyval(x, self.approximation_coefficients)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_basis, (self.name,)

    @functools.cached_property
    def _numba_type_(self) -> _BasisType:
        return _BasisType(self.name)


_GABOR = Basis(
    "gabor",
    _evaluate_gabor,
    -1 / TAU,
    0.1956187,
    gain_is_length=True,
    smooth=True,
    reach=1.9,
    degree=9,
    extent=3.6,
)
BASES = {
    basis.name: basis
    for basis in (
        _GABOR,
        replace(
            _GABOR,
            name="gaussian",
            profile=_evaluate_gaussian,
            high=math.exp(1.5) / (2 * TAU),
            reach=2.44,
            degree=5,
            extent=3.9,
            stretch=0.4,
        ),
        Basis(
            "spline",
            _evaluate_spline,
            -1.0,
            3.0,
            gain_is_length=False,
            smooth=False,
            reach=1.0,
            degree=2,
            extent=1.0,
            stretch=0.8,
        ),
        replace(_GABOR, name="oriented", oriented=True),
        replace(_GABOR, name="twisted", twisted=True),
    )
}


def _get_basis(name: str) -> Basis:
    return BASES[name]


class _BasisType(types.Dummy):
    """The Numba type of one basis, so that kernels are specialised for each basis."""


register_model(_BasisType)(models.OpaqueModel)
unbox(_BasisType)(lambda kind, value, c: NativeValue(c.context.get_dummy_value()))


def _register_attribute(attribute: str) -> None:
    @overload_attribute(_BasisType, attribute, strict=False, jit_options={"forceinline": True})
    def get_constant(basis: Any) -> Any:
        value = getattr(BASES[basis.name], attribute)
        return lambda basis: value


for _attribute in ("low", "high", "smooth", "reach", "extent", "stretch", "oriented", "twisted", "width"):
    _register_attribute(_attribute)


@overload_method(_BasisType, "profile", strict=False, jit_options={"forceinline": True})
def _compile_profile(basis: Any, u: Any) -> Any:
    profile = BASES[basis.name].profile
    return lambda basis, u: profile(u)


@overload_method(_BasisType, "estimate_profile", strict=False, jit_options={"forceinline": True})
def _compile_profile_estimate(basis: Any, x: Any) -> Any:
    horner = simd.make_polynomial(*[BASES[basis.name].approximation_coefficients] * 2)

    def estimate_profile(basis: Any, x: Any) -> Any:
        factor = horner(x)
        return factor - x * factor

    return estimate_profile
