"""What numba lacks for working on bare memory: pointers, indirect calls and an atomic counter."""

from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

Pointer: TypeAlias = Any

OPTIONS = {"error_model": "numpy"}  # division does not check for zero, so nothing can raise
_INNER = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# For functions that only compiled code may call. One that takes or returns lanes is `inlined`,
# which keeps them in registers.
compiled = numba.njit(**_INNER)
inlined = numba.njit(**_INNER, forceinline=True)

_INT64 = ir.IntType(64)


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """An address as a pointer to a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address, which takes a tuple's int64 values and returns one."""
    count = len(arguments)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        prototype = ir.FunctionType(_INT64, [_INT64] * count)
        function = builder.inttoptr(values[0], prototype.as_pointer())
        return builder.call(function, [builder.extract_value(values[1], i) for i in range(count)])

    return types.int64(types.int64, types.UniTuple(types.int64, count)), emit


@intrinsic
def claim_next(typing: Any, counter: Any) -> Any:
    """Atomically add one to an int64, and return its earlier value."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], _INT64(1), "monotonic")

    return types.int64(counter), emit
