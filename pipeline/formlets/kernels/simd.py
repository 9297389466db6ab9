"""Fixed-width SIMD vectors of floats for Numba kernels.

Arithmetic on a vector applies to all lanes, and LLVM splits it to fit the CPU's registers. A scalar
operand is rounded to the vector's precision and broadcast to all lanes.
Sums run in a fixed order, so results do not depend on memory alignment or on the caller.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

Vector = Any
"""Annotation for a vector inside a kernel."""

LANES = 32
"""Lanes of float32 in most loops: enough independent work to hide the latency of a polynomial."""

_INT = ir.IntType(32)
# Kernels call an intrinsic without its first argument, which type annotations cannot express.
intrinsic: Any = extending.intrinsic


class VectorType(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lanes))


def _shuffle_pair(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _shuffle_lanes(builder: Any, vector: Any, order: Any) -> Any:
    return _shuffle_pair(builder, vector, vector, list(order))


def _broadcast_scalar(context: Any, builder: Any, value: Any, value_type: Any, vector: VectorType) -> Any:
    if isinstance(value_type, VectorType):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, value_type, vector.dtype), _INT(0))
    return _shuffle_lanes(builder, first, [0] * vector.lanes)


def _find_vector_type(*operand_types: Any) -> VectorType | None:
    vectors = {value_type for value_type in operand_types if not isinstance(value_type, types.Number)}
    vector = vectors.pop() if len(vectors) == 1 else None
    return vector if isinstance(vector, VectorType) else None


def _make_lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            _broadcast_scalar(context, builder, value, value_type, signature.return_type)
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    return generate_code


def _define_lanewise(emit: Callable[..., Any], *operand_types: Any) -> Any:
    vector = _find_vector_type(*operand_types)
    return vector and (vector(*operand_types), _make_lowering(emit))


def _get_bit_width(vector: Any) -> int:
    return 32 if isinstance(vector.type.element, ir.FloatType) else 64


def _make_llvm_emitter(name: str) -> Callable[..., Any]:
    def emit_call(builder: Any, a: Any, *operands: Any) -> Any:
        symbol = f"llvm.{name}.v{a.type.count}f{_get_bit_width(a)}"
        value_type = ir.FunctionType(a.type, [a.type] * (1 + len(operands)))
        function = cgutils.get_or_insert_function(builder.module, value_type, symbol)
        return builder.call(function, [a, *operands])

    return emit_call


_multiply_add = _make_llvm_emitter("fmuladd")


def _is_product(value: Any) -> bool:
    return getattr(value, "opname", None) == "fmul"


# Multiply-add fusion is done here by a fixed rule. LLVM's own choice differs between its copies of a
# routine, so newly compiled code and cached code would round differently.
def _emit_add(builder: Any, a: Any, b: Any) -> Any:
    if _is_product(b):
        return _multiply_add(builder, *b.operands, a)
    return _multiply_add(builder, *a.operands, b) if _is_product(a) else builder.fadd(a, b)


def _emit_subtract(builder: Any, a: Any, b: Any) -> Any:
    if _is_product(b):
        return _multiply_add(builder, builder.fneg(b.operands[0]), b.operands[1], a)
    return _emit_add(builder, a, builder.fneg(b))


def _define_operator(emit: Callable[..., Any], *operators: Any) -> None:
    for function in operators:
        type_callable(function)(lambda context: lambda a, b: _find_vector_type(a, b))
        for left, right in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
            lower_builtin(function, left, right)(_make_lowering(emit))


_define_operator(_emit_add, operator.add, operator.iadd)
_define_operator(_emit_subtract, operator.sub, operator.isub)
_define_operator(ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_operator(ir.IRBuilder.fdiv, operator.truediv)
type_callable(operator.neg)(lambda context: lambda a: _find_vector_type(a))
lower_builtin(operator.neg, VectorType)(_make_lowering(ir.IRBuilder.fneg))


def _emit_select(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    return _emit_select(builder, a, b, a, b)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return _emit_select(builder, b, a, a, b)


@intrinsic
def select_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return ``then if a < b else otherwise`` in each lane."""
    return _define_lanewise(_emit_select, a, b, then, otherwise)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return _define_lanewise(_emit_minimum, a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _define_lanewise(_emit_maximum, a, b)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _define_lanewise(_make_llvm_emitter("sqrt"), a)


@intrinsic
def round_to_integer(_: Any, a: Any) -> Any:
    return _define_lanewise(_make_llvm_emitter("rint"), a)


@intrinsic
def fill_like(_: Any, like: Any, value: Any) -> Any:
    """Return a vector of the type of `like` with `value` in each lane."""
    return _define_lanewise(lambda builder, _, value: value, like, value)


@intrinsic
def from_previous_lane(_: Any, vector: Any, fill: Any) -> Any:
    """Return `vector` shifted up by one lane, with `fill` in the first lane."""
    order = [vector.lanes, *range(vector.lanes - 1)]
    return _define_lanewise(lambda builder, a, b: _shuffle_pair(builder, a, b, order), vector, fill)


@intrinsic
def from_next_lane(_: Any, vector: Any, fill: Any) -> Any:
    """Return `vector` shifted down by one lane, with `fill` in the last lane."""
    order = [*range(1, vector.lanes + 1)]
    return _define_lanewise(lambda builder, a, b: _shuffle_pair(builder, a, b, order), vector, fill)


@intrinsic
def build_power_of_two(_: Any, exponent: Any) -> Any:
    """Return 2 ** `exponent`, for integer values in the normal range, by setting the exponent bits."""

    def emit_power(builder: Any, a: Any) -> Any:
        mantissa, bias = (23, 127) if _get_bit_width(a) == 32 else (52, 1023)
        integers = ir.VectorType(ir.IntType(_get_bit_width(a)), a.type.count)
        # The ULP of the sum is 1, so its low bits are the biased exponent.
        biased = builder.fadd(a, ir.Constant(a.type, [2.0**mantissa + bias] * a.type.count))
        shift = ir.Constant(integers, [mantissa] * a.type.count)
        return builder.bitcast(builder.shl(builder.bitcast(biased, integers), shift), a.type)

    return _define_lanewise(emit_power, exponent)


def make_polynomial(float32_coefficients: Any, float64_coefficients: Any) -> Any:
    """Return an intrinsic that evaluates a polynomial. Coefficients are in order of increasing power."""

    def emit_horner(builder: Any, x: Any) -> Any:
        coefficients = float32_coefficients if _get_bit_width(x) == 32 else float64_coefficients
        *lower_terms, value = (ir.Constant(x.type, [float(c)] * x.type.count) for c in coefficients)
        for term in reversed(lower_terms):
            value = _multiply_add(builder, value, x, term)
        return value

    @intrinsic
    def evaluate_polynomial(_: Any, x: Any) -> Any:
        return _define_lanewise(emit_horner, x)

    return evaluate_polynomial


def _define_reduction(combine: Callable[..., Any], vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0]
        while (half := vector.type.count // 2) > 0:
            low = _shuffle_lanes(builder, vector, range(half))
            high = _shuffle_lanes(builder, vector, range(half, 2 * half))
            vector = combine(builder, low, high)
        return builder.extract_element(vector, _INT(0))

    return vector.dtype(vector), generate_code


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""
    return _define_reduction(lambda builder, a, b: builder.fadd(a, b), vector)


@intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    return _define_reduction(_emit_minimum, vector)


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    return _define_reduction(_emit_maximum, vector)


@intrinsic
def reduce_four_sums(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the sums of four vectors of eight lanes, as one vector of four."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def add_shuffled(left: Any, right: Any, order: list[int], shift: int) -> Any:
            shifted = [lane + shift for lane in order]
            return builder.fadd(
                _shuffle_pair(builder, left, right, order), _shuffle_pair(builder, left, right, shifted)
            )

        interleaved = [0, 8, 1, 9, 4, 12, 5, 13]
        first = add_shuffled(values[0], values[1], interleaved, 2)
        second = add_shuffled(values[2], values[3], interleaved, 2)
        halves = add_shuffled(first, second, [0, 1, 8, 9, 4, 5, 12, 13], 2)
        return add_shuffled(halves, halves, [0, 1, 2, 3], 4)

    return VectorType(a.dtype, 4)(a, b, c, d), generate_code


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of a nonzero integer."""
    return bits(bits), lambda context, builder, signature, values: builder.cttz(values[0], cgutils.true_bit)


def _emit_address(context: Any, builder: Any, signature: Any, values: Any, vector: VectorType) -> Any:
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        pairs = list(zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True))
    else:
        pairs = [(values[1], index_type)]
    index = [context.cast(builder, value, value_type, types.intp) for value, value_type in pairs]
    array = context.make_array(array_type)(context, builder, values[0])
    first = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(first, context.get_value_type(vector).as_pointer())


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return `lanes` consecutive items of a C-contiguous array from `index`. Bounds are not checked."""
    if array.layout != "C" or not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = VectorType(array.dtype, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_address(context, builder, signature, values, vector)
        return builder.load(address, align=4, typ=context.get_value_type(vector))

    return vector(array, index, lanes), generate_code


@intrinsic(prefer_literal=True)
def load_integers(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Like `load`, but convert signed integers to a float32 vector."""
    if array.layout != "C" or not isinstance(lanes, types.IntegerLiteral):
        return None
    integers = VectorType(array.dtype, lanes.literal_value)
    vector = VectorType(types.float32, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_address(context, builder, signature, values, integers)
        loaded = builder.load(address, align=1, typ=context.get_value_type(integers))
        return builder.sitofp(loaded, context.get_value_type(vector))

    return vector(array, index, lanes), generate_code


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to consecutive items of a C-contiguous array from `index`. Bounds are not checked."""
    if array.layout != "C" or array.dtype != vector.dtype:
        return None

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _emit_address(context, builder, signature, values, vector), align=4)
        return context.get_dummy_value()

    return types.none(array, index, vector), generate_code
