"""What the device cannot do, or cannot be trusted to do."""

import math
from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .call import Call, tensors_in
from .table import DYNAMIC_SHAPES, HOST_READS, LONGEST_STABLE_SORT, NATIVE_DTYPES, VIEWS


class Rule(Enum):
    OPERATION = "an operation or dtype that is not native"
    OVERFLOW = "integer overflow"
    HOST_READ = "a read back to the host"
    DYNAMIC_SHAPE = "a shape that depends on the data"
    GENERATOR = "a generator on the device"


class EmulationError(AssertionError):
    """Code under the emulation broke `rule`."""

    def __init__(self, rule: Rule, detail: str) -> None:
        super().__init__(rule, detail)
        self.rule, self.detail = rule, detail

    def __str__(self) -> str:
        return f"{self.rule.value}: {self.detail}"


Breaches = Iterator[tuple[Rule, str]]

_NOT_DATA = frozenset({"index", "indices", "mask", "condition"})
_GROWING = frozenset(
    {"abs", "add", "addcmul", "cumsum", "index_add", "mul", "neg", "pow", "rsub", "sub", "sum"}
)
_SHIFTS = frozenset(name for name in NATIVE_DTYPES if "shift" in name)
_OVERWRITING = frozenset({"copy", "fill", "random", "zero"})
_MAY_OVERFLOW = _GROWING | _SHIFTS | {"_to_copy", "copy"}
_MEET_INT64 = NATIVE_DTYPES.keys() - VIEWS | {"lift_fresh"}
_INTEGERS = frozenset({torch.int8, torch.int16, torch.int32, torch.int64})


def check_before(call: Call) -> Breaches:
    """The breaches that show in the call's signature."""
    name, arguments = call.name, call.arguments
    if arguments.get("generator") is not None:
        yield Rule.GENERATOR, f"{name} was given one"
    if name in HOST_READS:
        yield Rule.HOST_READ, f"{name} returns a Python value"
    elif _has_dynamic_shape(call):
        yield Rule.DYNAMIC_SHAPE, f"in {name}"
    elif name not in NATIVE_DTYPES:
        yield Rule.OPERATION, f"{name} is not in the device's table"
    else:
        for tensor in call.tensors(skipping=_NOT_DATA):
            yield from _check_dtype(name, tensor)
        if name not in VIEWS:
            yield from _check_scalars(call)


def check_values(call: Call, narrow: bool) -> Breaches:
    """The breaches that show in the tensors' values. `narrow` holds int64 in 32 bits."""
    if call.name in (_MEET_INT64 if narrow else _MAY_OVERFLOW):
        yield from _check_integers(call, narrow)


def check_after(call: Call, output: Any) -> Breaches:
    """The breaches that show only in the dtype of the result."""
    chooses_dtype = "dtype" in call.arguments or next(call.tensors(), None) is None
    if chooses_dtype and call.name in NATIVE_DTYPES:
        for tensor in tensors_in(output):
            yield from _check_dtype(call.name, tensor)


def _check_dtype(name: str, tensor: Tensor) -> Breaches:
    if tensor.dtype not in NATIVE_DTYPES[name]:
        yield Rule.OPERATION, f"{name} does not take {tensor.dtype}"


def _has_dynamic_shape(call: Call) -> bool:
    if call.name == "repeat_interleave":
        return call.arguments.get("output_size") is None
    if call.name in ("index", "index_put"):
        return any(index.dtype == torch.bool for index in tensors_in(call.arguments["indices"]))
    return call.name in DYNAMIC_SHAPES


def _check_scalars(call: Call) -> Breaches:
    name, arguments = call.name, call.arguments
    for value in arguments.values():
        if type(value) is int and not -(2**31) <= value < 2**31:
            yield Rule.OVERFLOW, f"the constant {value} in {name} does not fit int32"
        elif (type(value) is float and math.isnan(value)) or (type(value), name) == (bool, "mul"):
            yield Rule.OPERATION, f"{name} with the literal {value} leaves a compiled graph"
    if name == "full" and type(arguments["fill_value"]) is bool:
        yield Rule.OPERATION, "full with a Python bool leaves a compiled graph"
    if name in ("sort", "argsort") and arguments.get("stable"):
        tensor, dim = arguments["self"], arguments.get("dim", -1)
        if dim % tensor.ndim == 0 or tensor.shape[dim] > LONGEST_STABLE_SORT:
            yield Rule.OPERATION, f"a stable sort of shape {list(tensor.shape)} runs on the CPU"


def _check_integers(call: Call, narrow: bool) -> Breaches:
    name, arguments = call.name, call.arguments

    def fit(values: Tensor, dtype: torch.dtype | None) -> Breaches:
        if dtype in _INTEGERS and values.dtype != torch.bool and values.numel():
            limits = torch.iinfo(torch.int32 if narrow and dtype == torch.int64 else dtype)
            low, high = (end.item() for end in values.aminmax())
            if not limits.min <= low <= high <= limits.max:
                yield Rule.OVERFLOW, f"{name} meets {low} to {high}, in {limits.bits} bits"

    if narrow and not name.endswith("_like"):
        for tensor in call.tensors(frozenset({"out", "self"} if name in _OVERWRITING else {"out"})):
            if tensor.dtype == torch.int64:
                yield from fit(tensor, torch.int64)
    if name in _SHIFTS:
        count = arguments["other"]
        outside = (count < 0) | (count >= 32)
        if outside.any() if isinstance(outside, Tensor) else outside:
            yield Rule.OVERFLOW, f"{name} has a count outside 0 to 31"
    elif name == "_to_copy":
        yield from fit(arguments["self"], arguments.get("dtype"))
    elif name == "copy":
        yield from fit(arguments["src"], arguments["self"].dtype)
    elif name in _GROWING and (dtype := _result_dtype(call)) in _INTEGERS:
        wide = {
            key: value.double() if isinstance(value, Tensor) else None
            for key, value in arguments.items()
            if key == "dtype" or (isinstance(value, Tensor) and key not in _NOT_DATA)
        }
        yield from fit(call.run(**wide), dtype)


def _result_dtype(call: Call) -> torch.dtype:
    arguments = call.arguments
    first = arguments["self"]
    if call.name in ("sum", "cumsum"):
        return arguments.get("dtype") or (first.dtype if first.is_floating_point() else torch.int64)
    if call.name in ("add", "mul", "rsub", "sub", "pow"):
        second = arguments["other" if "other" in arguments else "exponent"]
        return torch.result_type(first, second)
    return first.dtype
