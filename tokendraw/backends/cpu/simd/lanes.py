"""A numba type for 64 values side by side, one group's worth.

It is an LLVM vector, which LLVM splits into whatever registers the CPU has, so nothing depends
on the auto-vectoriser. Operators work lane by lane. A scalar operand takes the lanes' type, and
integers wrap.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ....interface.limits import GROUP

Lanes: TypeAlias = Any


class LanesType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"tokendraw.Lanes({element})")


MASK = LanesType(types.boolean)


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, GROUP))


def _choose(lanes: LanesType, real: Any, signed: Any, unsigned: Any) -> Any:
    if isinstance(lanes.element, types.Float):
        return real
    return signed if getattr(lanes.element, "signed", False) else unsigned


def _lanes_among(*operands: Any) -> Any:
    found = {operand for operand in operands if isinstance(operand, LanesType)}
    return found.pop() if len(found) == 1 else None


def _spread(context: Any, builder: Any, lanes: LanesType, kinds: Any, values: Any) -> list[Any]:
    """The operands as vectors, with each scalar copied to every lane."""
    blank = context.get_value_type(lanes)(ir.Undefined)
    zeros = ir.VectorType(cgutils.int32_t, GROUP)(None)
    vectors = []
    for kind, value in zip(kinds, values, strict=True):
        if kind != lanes:
            scalar = context.cast(builder, value, kind, lanes.element)
            first = builder.insert_element(blank, scalar, cgutils.int32_t(0))
            value = builder.shuffle_vector(first, blank, zeros)
        vectors.append(value)
    return vectors


def _llvm(builder: Any, name: str, result: Any, operands: list[Any], **flags: Any) -> Any:
    prototype = ir.FunctionType(result, [operand.type for operand in operands])
    name = f"llvm.{name}.v{GROUP}{operands[0].type.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, prototype, name)
    return builder.call(function, operands, **flags)


def _compare(builder: Any, lanes: LanesType, symbol: str, left: Any, right: Any) -> Any:
    compare = _choose(lanes, builder.fcmp_ordered, builder.icmp_signed, builder.icmp_unsigned)
    return compare(symbol, left, right)


def _define_operator(function: Any, emit: Callable[..., Any], result: Any = None) -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        return lambda left, right: (result or left) if isinstance(left, LanesType) else None

    @lower_builtin(function, LanesType, LanesType)
    @lower_builtin(function, LanesType, types.Number)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = signature.args[0]
        return emit(builder, lanes, *_spread(context, builder, lanes, signature.args, values))


def _arithmetic(function: Any, *instructions: str | None) -> None:
    def emit(builder: Any, lanes: LanesType, left: Any, right: Any) -> Any:
        return getattr(builder, _choose(lanes, *instructions))(left, right)

    _define_operator(function, emit)


def _comparison(function: Any, symbol: str) -> None:
    def emit(builder: Any, lanes: LanesType, left: Any, right: Any) -> Any:
        return _compare(builder, lanes, symbol, left, right)

    _define_operator(function, emit, MASK)


_arithmetic(operator.add, "fadd", "add", "add")
_arithmetic(operator.sub, "fsub", "sub", "sub")
_arithmetic(operator.mul, "fmul", "mul", "mul")
_arithmetic(operator.and_, None, "and_", "and_")
_arithmetic(operator.or_, None, "or_", "or_")
_arithmetic(operator.xor, None, "xor", "xor")
_arithmetic(operator.lshift, None, "shl", "shl")
_arithmetic(operator.rshift, None, "ashr", "lshr")
_comparison(operator.lt, "<")
_comparison(operator.le, "<=")
_comparison(operator.eq, "==")
_comparison(operator.ge, ">=")
_comparison(operator.gt, ">")


def _vector_at(context: Any, builder: Any, lanes: LanesType, base: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), context.get_value_type(lanes).as_pointer())


@intrinsic
def load(typing: Any, source: Any, index: Any) -> Any:
    """The 64 values from `source[index]` on, at any alignment."""
    lanes = LanesType(source.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_vector_at(context, builder, lanes, *values), align=1)

    return lanes(source, types.int64), emit


@intrinsic
def store(typing: Any, target: Any, index: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _vector_at(context, builder, lanes, *values[:2]), align=1)
        return context.get_dummy_value()

    return types.none(target, types.int64, lanes), emit


@intrinsic
def full(typing: Any, scalar: Any, element: Any) -> Any:
    lanes = LanesType(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _spread(context, builder, lanes, [scalar], values[:1])[0]

    return lanes(scalar, element), emit


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """0 to 63, as int32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return ir.VectorType(cgutils.int32_t, GROUP)([cgutils.int32_t(i) for i in range(GROUP)])

    return LanesType(types.int32)(), emit


@intrinsic
def view(typing: Any, lanes: Any, element: Any) -> Any:
    """The same bits as another type of the same width."""
    result = LanesType(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(lanes, element), emit


@intrinsic
def convert(typing: Any, lanes: Any, element: Any) -> Any:
    """Signed integers as wider ones or as floats, or floats as wider floats."""
    result = LanesType(element.instance_type)
    instruction = _choose(lanes, "fpext", _choose(result, "sitofp", "sext", None), None)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if result == lanes:
            return values[0]
        return getattr(builder, instruction)(values[0], context.get_value_type(result))

    return result(lanes, element), emit


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    lanes = _lanes_among(chosen, otherwise)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        options = _spread(context, builder, lanes, signature.args[1:], values[1:])
        return builder.select(values[0], *options)

    return lanes(MASK, chosen, otherwise), emit


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, fused where the CPU can."""
    lanes = _lanes_among(left, right, addend)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _spread(context, builder, lanes, signature.args, values)
        return _llvm(builder, "fmuladd", operands[0].type, operands)

    return lanes(left, right, addend), emit


def _reduction(*names: str | None) -> Any:
    def reduce(typing: Any, lanes: Any) -> Any:
        name = f"vector.reduce.{_choose(lanes, *names)}"
        flags = _choose(lanes, ("nnan", "nsz"), (), ())

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _llvm(builder, name, values[0].type.element, list(values), fastmath=flags)

        return lanes.element(lanes), emit

    return intrinsic(reduce)


# Float lanes must hold no NaN.
highest = _reduction("fmax", "smax", "umax")
lowest = _reduction("fmin", "smin", "umin")
total = _reduction(None, "add", "add")


@intrinsic
def real_total(typing: Any, lanes: Any) -> Any:
    """The sum of float lanes in float64, half on half, so that its order is the same on any CPU."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, size = values[0], GROUP
        if lanes.element != types.float64:
            sums = builder.fpext(sums, ir.VectorType(ir.DoubleType(), GROUP))
        while size := size // 2:
            picks = ir.VectorType(cgutils.int32_t, size)
            low, high = (
                builder.shuffle_vector(sums, sums, picks(list(range(start, start + size))))
                for start in (0, size)
            )
            sums = builder.fadd(low, high)
        return builder.extract_element(sums, cgutils.int32_t(0))

    return types.float64(lanes), emit
