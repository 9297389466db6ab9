"""Generate the CUDA source for a basis, from the same declaration as the CPU kernels."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from formlets.kernels.codec import scan, view
from formlets.kernels.codec.basis import TWIST, Basis

THREADS = 128
_MAX_SCALES_PER_THREAD = 16
# The out-of-reach test only saves time at scales whose reach is below this fraction of the largest scale.
_SHORT_REACH = 0.6
_CHANNELS = ("X", "Y", "AX", "AY", "A_RESIDUAL", "BX", "BY", "B_RESIDUAL", "CHANNELS")
_COLUMNS = ("SITE_X", "SITE_Y", "SITE_SCALE", "SITE_DIRECTION", "SITE_CONCENTRATION", "SITE_COLUMNS")
_C_TEMPLATES = {
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "divide": "({} / {})",
    "negative": "(-{})",
    "maximum": "fmaxf({}, {})",
    "exp": "expf({})",
    # Unlike sinf and cosf, these need no range-reduction table in local memory.
    "sin": f"sinpif({{}} * {1 / math.pi}f)",
    "cos": f"cospif({{}} * {1 / math.pi}f)",
}


class _Expression(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbolic array that records the ufuncs applied to it as a C expression."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> _Expression:
        return _Expression(_C_TEMPLATES[ufunc.__name__].format(*map(_format_operand, operands)))


def _format_operand(value: Any) -> str:
    return value.text if isinstance(value, _Expression) else f"({float(value)!r}f)"


def compute_scales_per_thread(scale_count: int) -> int:
    """Return the number of scales that each thread scores.

    A thread needs three registers for each scale, so many scales are split evenly over several threads.
    """
    return math.ceil(scale_count / math.ceil(scale_count / _MAX_SCALES_PER_THREAD))


@functools.cache
def generate_source(basis: Basis, scales_per_thread: int) -> str:
    """Return the CUDA source for threads that each score `scales_per_thread` scales."""
    constants = {
        "THREADS": THREADS,
        "SCALES_PER_THREAD": scales_per_thread,
        "SMOOTH": basis.smooth,
        "ORIENTED": basis.oriented,
    }
    constants["SHORT_SCALES"] = round(scales_per_thread * _SHORT_REACH / basis.reach)
    constants |= {name: getattr(view, name) for name in _CHANNELS}
    constants |= {name: getattr(scan, name) for name in _COLUMNS}
    *lower, horner = map(_format_operand, basis.approximation_coefficients)
    for coefficient in reversed(lower):
        horner = f"fmaf({horner}, x, {coefficient})"
    exact = _format_operand(basis.profile(_Expression("u"))[0])
    lines = [
        *(f"constexpr int {name} = {int(value)};" for name, value in constants.items()),
        f"constexpr float LOW = {_format_operand(basis.low)}, HIGH = {_format_operand(basis.high)};",
        f"constexpr float TWIST = {_format_operand(TWIST * basis.twisted)};",
        "__device__ __forceinline__ float estimate_profile(float x) "
        f"{{ float p = {horner}; return fmaf(-x, p, p); }}",
        f"__device__ __forceinline__ float evaluate_profile(float u) {{ return {exact}; }}",
    ]
    return "\n".join([*lines, Path(__file__).with_name("kernels.cu").read_text("utf-8")])
