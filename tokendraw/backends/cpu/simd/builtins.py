"""Stand-ins for four of Python's built-ins, which the compiler puts in their place.

numba compiles a whole function for each use of `min`, `max` or `int` with new types. Its `range`
counts twice, and takes LLVM a second round of optimisation to turn into a plain loop.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model


def _extreme(beats: Callable[[Any, Any], bool]) -> Any:
    """`min` or `max` of numbers, by Python's rule: a later one must beat the best so far."""

    def extreme(typing: Any, *numbers: Any) -> Any:
        kind = typing.unify_types(*numbers)

        def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
            compare = context.get_function(beats, types.boolean(kind, kind))
            best, *others = _cast_all(context, builder, values[0], numbers, kind)
            for other in others:
                best = builder.select(compare(builder, (other, best)), other, best)
            return best

        return kind(types.StarArgTuple.from_types(numbers)), emit

    return intrinsic(extreme)


@intrinsic
def _integer(typing: Any, number: Any) -> Any:
    kind = number if isinstance(number, types.Integer) else types.int64

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return context.cast(builder, values[0], number, kind)

    return kind(number), emit


class _RangeType(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("tokendraw.Range", types.int64)


@register_model(_RangeType)
class _RangeModel(models.StructModel):
    def __init__(self, manager: Any, iterator: _RangeType) -> None:
        place = types.EphemeralPointer(types.int64)
        members = [("next", place), ("stop", types.int64), ("step", types.int64)]
        super().__init__(manager, iterator, members)


@intrinsic
def _range(typing: Any, *bounds: Any) -> Any:
    """An iterator, and so for one loop. It counts in int64."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        given = _cast_all(context, builder, values[0], bounds, types.int64)
        zero, one = (context.get_constant(types.int64, number) for number in (0, 1))
        start, stop, step = (zero, *given, one) if len(given) == 1 else (*given, one)[:3]
        state = cgutils.alloca_once_value(builder, start), stop, step
        return cgutils.make_anonymous_struct(builder, state)

    if not all(isinstance(bound, types.Integer) for bound in bounds):
        return None
    return _RangeType()(types.StarArgTuple.from_types(bounds)), emit


@lower_builtin("iternext", _RangeType)
@iternext_impl(RefType.UNTRACKED)
def _next_number(context: Any, builder: Any, call: Any, values: Any, result: Any) -> None:
    place, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    number, rising = builder.load(place), builder.icmp_signed(">", step, step.type(0))
    below, above = (builder.icmp_signed(symbol, number, stop) for symbol in "<>")
    result.set_valid(builder.select(rising, below, above))
    result.yield_(number)
    builder.store(builder.add(number, step, flags=["nsw"]), place)


def _cast_all(context: Any, builder: Any, packed: Any, kinds: Any, kind: Any) -> list[Any]:
    values = cgutils.unpack_tuple(builder, packed, len(kinds))
    return [context.cast(builder, *pair, kind) for pair in zip(values, kinds, strict=True)]


BUILTINS = (
    (min, _extreme(operator.lt)),
    (max, _extreme(operator.gt)),
    (int, _integer),
    (range, _range),
)
