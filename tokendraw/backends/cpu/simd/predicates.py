"""Counting and visiting the true lanes of a comparison."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from .lanes import MASK

_BITS = ir.IntType(64)


class _TrueLanesType(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("tokendraw.TrueLanes", types.int64)


@register_model(_TrueLanesType)
class _TrueLanesModel(models.PrimitiveModel):
    """Points to the bits not yet visited, on the stack."""

    def __init__(self, manager: Any, iterator: _TrueLanesType) -> None:
        super().__init__(manager, iterator, _BITS.as_pointer())


@intrinsic
def true_lanes(typing: Any, mask: Any) -> Any:
    """An iterator over the numbers of the true lanes, lowest first."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once_value(builder, builder.bitcast(values[0], _BITS))

    return _TrueLanesType()(MASK), emit


@lower_builtin("iternext", _TrueLanesType)
@iternext_impl(RefType.UNTRACKED)
def _next_lane(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    bits = builder.load(values[0])
    result.set_valid(builder.icmp_unsigned("!=", bits, _BITS(0)))
    result.yield_(builder.cttz(bits, cgutils.false_bit))
    builder.store(builder.and_(bits, builder.sub(bits, _BITS(1))), values[0])


@intrinsic
def count(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctpop(builder.bitcast(values[0], _BITS))

    return types.int64(MASK), emit


@intrinsic
def to_bits(typing: Any, mask: Any) -> Any:
    """An int64 whose bit n is lane n."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], _BITS)

    return types.int64(MASK), emit


@intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(MASK))

    return MASK(types.int64), emit
