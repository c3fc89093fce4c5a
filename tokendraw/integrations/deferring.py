"""Logits that are not computed until something other than a head needs them.

A model's output layer returns them, and they note what the model does next. So no model has to be
known by name: a slice, a scale or a soft cap goes to the head, and any other op gets real values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..interface.config import LOGITS_DTYPES

_aten = torch.ops.aten
_IN_PLACE = (_aten.mul_, _aten.div_, _aten.tanh_)
_TANH = None  # among factors
_LEAST_FACTOR, _MOST_FACTOR = 1e-6, 1e6  # as `create_head` takes


@dataclass(eq=False)
class Trace:
    """One call of an output layer, and the chain of ops on its result."""

    weight: Tensor
    bias: Tensor | None
    hidden: Tensor  # sliced as the logits have been
    dtype: torch.dtype
    compute: Callable[[], Tensor]
    ops: list[Callable[[Tensor], Tensor]] = field(default_factory=list)
    factors: list[float | None] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)  # along the chain, once they are needed

    def scale_and_cap(self) -> tuple[float, float | None] | None:
        """None if the factors are not those of a head."""
        match self.factors:
            case []:
                return 1.0, None
            case [float(scale)]:
                return scale, None
            case [float(inverse), None, float(cap)] if math.isclose(inverse * cap, 1):
                return 1.0, cap
            case [float(scale), float(inverse), None, float(cap)] if math.isclose(inverse * cap, 1):
                return scale, cap
        return None


class Deferred(Tensor):
    origin: Trace
    place: int  # in the chain
    form: Tensor  # on the meta device, with the shape, strides and dtype of the values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, trace: Trace, form: Tensor) -> "Deferred":
        logits = Tensor._make_wrapper_subclass(
            cls, form.shape, form.stride(), form.storage_offset(),
            dtype=form.dtype, device=trace.hidden.device,
        )  # fmt: skip
        logits.origin, logits.place, logits.form = trace, len(trace.ops), form
        return logits

    # These three reach the values without an op.
    def data_ptr(self) -> int:
        return computed(self).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return computed(self).numpy(force=force)

    def tolist(self) -> list[Any]:
        return computed(self).tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
            return result
        form = _follow(op.overloadpacket, *args, **kwargs) if args and pending(args[0]) else None
        if form is not None:
            logits, *rest = args
            logits.origin.ops.append(lambda value: op(value, *rest, **kwargs))
            if op.overloadpacket not in _IN_PLACE:
                return Deferred(logits.origin, form)
            logits.place += 1
            return logits
        args, kwargs = tree_map_only(Deferred, computed, (args, kwargs))
        return op(*args, **kwargs)


def defer(
    weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    dtype: torch.dtype,
    compute: Callable[[], Tensor],
) -> Tensor:
    """What `compute` returns, which must be `hidden @ weight.T + bias` in `dtype`."""
    tensors = (weight, hidden) if bias is None else (weight, hidden, bias)
    plain = all(
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.device) == (weight.dtype, weight.device)
        and not is_misaligned(tensor)
        for tensor in tensors
    )
    changed = torch.is_grad_enabled() or torch.is_autocast_enabled(weight.device.type)
    if changed or not plain or weight.dtype not in LOGITS_DTYPES:
        return compute()
    form = torch.empty(*hidden.shape[:-1], weight.shape[0], dtype=dtype, device="meta")
    return Deferred(Trace(weight, bias, hidden, dtype, compute), form)


def is_misaligned(tensor: Tensor) -> bool:
    """As a weight is that was mapped from an older safetensors file, such as GPT-2's."""
    return tensor.is_cpu and tensor.data_ptr() % tensor.itemsize != 0


def pending(logits: object) -> Trace | None:
    """The trace of logits that end their chain, if nothing has needed values so far."""
    if not isinstance(logits, Deferred):
        return None
    trace = logits.origin
    return trace if logits.place == len(trace.ops) and not trace.values else None


def computed(logits: Tensor) -> Tensor:
    """An ordinary tensor, with the very values that it would have had."""
    if not isinstance(logits, Deferred):
        return logits
    trace = logits.origin
    if not trace.values:
        values = [trace.compute()]
        for op in trace.ops:
            values.append(op(values[-1]))
        trace.values = values
    return trace.values[logits.place]


def _follow(op: Any, logits: Deferred, *args: Any, **kwargs: Any) -> Tensor | None:
    """Note an op that a head can stand in for, and return the form of its result."""
    trace, form, dtype = logits.origin, logits.form, logits.dtype
    if op is _aten.alias:
        return form
    if op in (_aten.slice, _aten.select) and args and not kwargs:
        if args[0] % form.ndim < form.ndim - 1:
            trace.hidden = op(trace.hidden, *args)
        elif op is _aten.select or len(args) != 3 or args[1] not in (0, None):
            return None  # only the last columns may be dropped
        return cast(Tensor, op(form, *args))
    if op is _aten._to_copy:
        dtype, device = kwargs.get("dtype") or dtype, kwargs.get("device") or logits.device
        if dtype not in (logits.dtype, torch.float32) or device != logits.device:
            return None
    elif dtype != trace.dtype or kwargs:  # a head rounds each step to its own dtype
        return None
    elif op in (_aten.tanh, _aten.tanh_):
        trace.factors.append(_TANH)
    elif op in (_aten.mul, _aten.mul_, _aten.div, _aten.div_) and _is_factor(args[0]):
        factor = float(args[0]) if op in (_aten.mul, _aten.mul_) else 1 / args[0]
        trace.factors += [factor] * (factor != 1)
    else:
        return None
    return torch.empty(form.shape, dtype=dtype, device="meta")


def _is_factor(value: object) -> bool:
    return isinstance(value, int | float) and _LEAST_FACTOR <= value <= _MOST_FACTOR
