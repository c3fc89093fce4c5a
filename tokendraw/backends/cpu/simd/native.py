"""What numba lacks for working on bare memory: pointers, indirect calls and an atomic counter."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Pointer: TypeAlias = Any

OPTIONS = {"error_model": "numpy"}  # division does not check for zero, so nothing can raise

# Our pipeline rests on numba's internals, so a release that it has not met gets numba's own.
NEWEST_TESTED = (0, 68)
IS_TESTED = numba.version_info.short <= NEWEST_TESTED


def _inner(function: Callable[..., Any], attribute: str | None = None) -> Any:
    if not IS_TESTED:
        return numba.njit(**OPTIONS, forceinline=attribute == "alwaysinline")(function)
    from .compiler import inner_function

    return inner_function(function, attribute)


# For functions that only compiled code may call. One that takes or returns lanes is `inlined`,
# which keeps them in registers.
compiled = _inner
inlined = partial(_inner, attribute="alwaysinline")
# For what is seldom run. Inlined, it is compiled for each caller, and slows a loop around it.
outlined = partial(_inner, attribute="noinline")

_INT64 = ir.IntType(64)


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """An address as a pointer to a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def address_of(typing: Any, target: Any) -> Any:
    """A pointer or a struct as an integer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], _INT64)

    return types.int64(target), emit


@intrinsic
def advance(typing: Any, start: Any, elements: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return start(start, types.int64), emit


@intrinsic
def invoke(typing: Any, address: Any, *arguments: Any) -> Any:
    """Call the C function at an address. It takes int64s, structs as addresses, and returns one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [
            word if word.type == _INT64 else builder.ptrtoint(word, _INT64)
            for word in cgutils.unpack_tuple(builder, values[1])
        ]
        prototype = ir.FunctionType(_INT64, [_INT64] * len(words))
        return builder.call(builder.inttoptr(values[0], prototype.as_pointer()), words)

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to bring an address into the cache. Any address will do: it cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target = builder.inttoptr(values[0], cgutils.voidptr_t)
        for_reading, into_every_level, as_data = (cgutils.int32_t(n) for n in (0, 3, 1))
        operands = [target, for_reading, into_every_level, as_data]
        prototype = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(function, operands)
        return context.get_dummy_value()

    return types.none(types.int64), emit


@intrinsic
def claim_next(typing: Any, counter: Any) -> Any:
    """Atomically add one to an int64, and return its earlier value."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], _INT64(1), "monotonic")

    return types.int64(counter), emit
