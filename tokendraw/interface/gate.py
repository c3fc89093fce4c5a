"""What every tensor passes before its address is taken, whichever backend is to read it.

These checks hold under any config; `call` adds those that depend on one. An input whose values are
not in its memory is replaced, for that call, by one whose values are. An output is refused.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cache
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor

from .batch import Batch, tensors_of
from .drafts import Drafts
from .logprobs import Logprobs
from .masks import SamplingMasks
from .memory import ADDRESSED, check_plain, is_plain, overlap, readable, span
from .result import SampleResult
from .seals import Seal, guard, keep, seal_checked, seal_if_known, tensor_fields
from .state import RequestState
from .state_layout import check_state

_Record = TypeVar("_Record")


class Layout:
    """What is known of some logits without asking them. Logits that are alike share one."""

    def __init__(self, logits: Tensor, guarded: bool = True) -> None:
        self.shape, self.strides = tuple(logits.shape), logits.stride()
        self.dtype, self.itemsize, self.device = logits.dtype, logits.itemsize, logits.device
        self.addressed = guarded and logits.device.type in ADDRESSED
        if guarded:
            self.span, self.matches = span(logits), guard(logits)


_layouts: dict[torch.Size, tuple[Layout, ...]] = {}


def pass_logits(name: str, logits: Tensor, out: Seal | None = None) -> tuple[Tensor, Layout]:
    """Plain logits of any shape, which share no memory with `out`. Or `ValueError`."""
    try:
        for layout in _layouts.get(logits.shape, ()):  # a nested tensor has no shape
            if not layout.addressed:
                break
            storage = logits.untyped_storage()  # and a sparse one no storage
            if layout.matches(logits):
                if (
                    logits.storage_offset() * layout.itemsize + layout.span <= storage.nbytes()
                    and not logits.data_ptr() % layout.itemsize
                    and (out is None or storage not in out.storages)
                ):
                    return logits, layout
                break
    except (AttributeError, RuntimeError, TypeError):
        pass
    if not isinstance(logits, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(logits).__name__}")
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        raise ValueError(f"{name} cannot be read under a FakeTensorMode")
    logits = readable(name, logits)
    if out is not None:
        logits = _apart(logits, out)
    for layout in _layouts.get(logits.shape, ()):
        if layout.matches(logits):
            return logits, layout
    layout = Layout(logits)
    keep(_layouts, logits.shape, layout)
    return logits, layout


def pass_batch(batch: Batch) -> tuple[Batch, Seal]:
    """The batch or a stand-in, and its seal, which holds, as does its state's. Or `ValueError`."""
    seal = getattr(batch, "_seal", None)
    if not (seal and seal.holds()):
        if not isinstance(batch, Batch):
            raise ValueError(f"batch must be a Batch, not {type(batch).__name__}")
        key, tensors = tensors_of(batch)
        if seal or not (seal := seal_if_known(key, tensors)):
            if not all(is_plain(name, tensor) for name, tensor in _tensors("batch", batch)):
                return pass_batch(_with_tensors("batch", batch, readable))
            _check_again(batch)
            seal = seal_checked(key, tensors)
        vars(batch)["_seal"] = seal
    if seal.state is None and batch.state is not None:
        state = pass_state(batch.state)
        if state.form.device != seal.form.device:
            raise ValueError("the batch's state is on another device than its slots")
        seal.state = state
    return batch, seal


def pass_state(state: RequestState) -> Seal:
    """The state's seal, which holds. Or `ValueError`."""
    seal = getattr(state, "_seal", None)
    if not (seal and seal.holds()):
        if not isinstance(state, RequestState):
            raise ValueError(f"state must be a RequestState, not {type(state).__name__}")
        named = dict(_tensors("state", state))
        for name, tensor in named.items():
            check_plain(name, tensor)
        check_state(state)
        seal = vars(state)["_seal"] = seal_checked(tuple(named), list(named.values()))
    return seal


def pass_out(out: Any) -> Seal:
    """The seal, which holds, of a `SampleResult` or a `VerifyResult` to fill. Or `ValueError`."""
    seal = out._seal
    if seal and seal.holds():
        return seal
    rows = out
    values: tuple[Tensor | None, ...] = ()
    if not isinstance(out, SampleResult):
        rows, values = out.rows, (out.tokens, out.counts, out.status)
    values += (rows.tokens, rows.status)
    if rows.logprobs is not None:
        values += _LOGPROBS(rows.logprobs)
    if rows.masks is not None:
        values += _MASKS(rows.masks)
    tensors = [value for value in values if value is not None]
    key = (rows is out, rows.tokens.numel(), out.tokens.numel(), len(values), len(tensors))
    if seal or not (seal := seal_if_known(key, tensors)):
        for name, tensor in _tensors("out", out):
            check_plain(name, tensor)
        _check_again(out)
        seal = seal_checked(key, tensors)
    if len(seal.storages) < len(seal.addresses):
        _check_disjoint(out, seal)
    seal.watched = tuple(seal.storages.items())
    vars(out)["_seal"] = seal
    return seal


def pass_result(result: _Record) -> _Record:
    """A `SampleResult` or a `VerifyResult` to read, sealed. Or a stand-in, or `ValueError`."""
    try:
        pass_out(result)
    except ValueError:
        result = _with_tensors("result", result, lambda name, part: readable(name, part).clone())
        pass_out(result)
    return result


def apart_from(out: Seal, batch: Batch, seal: Seal) -> Batch:
    """A batch that has passed, or a stand-in with copies of the tensors that `out` would change."""
    if seal.state is not None and not out.storages.keys().isdisjoint(seal.state.storages):
        raise ValueError("out shares memory with the batch's state")
    if out.storages.keys().isdisjoint(seal.storages) or not any(
        _meets(tensor, out) for tensor in seal.tensors
    ):
        return batch
    return pass_batch(_with_tensors("batch", batch, lambda _, tensor: _apart(tensor, out)))[0]


def _meets(tensor: Tensor, out: Seal) -> bool:
    if tensor.device.type not in ADDRESSED or tensor.untyped_storage() not in out.storages:
        return False
    return any(overlap(tensor, target) for target in out.tensors)


def _apart(tensor: Tensor, out: Seal) -> Tensor:
    return tensor.detach().clone() if _meets(tensor, out) else tensor


def _check_disjoint(out: object, seal: Seal) -> None:
    spans = sorted(
        (start, start + size) for tensor, start in seal.addresses if (size := tensor.nbytes)
    )
    if any(first[1] > second[0] for first, second in zip(spans, spans[1:], strict=False)):  # noqa: RUF007
        for (name, first), (other, second) in combinations(_tensors("out", out), 2):
            if overlap(first, second):
                raise ValueError(f"{name} and {other} overlap; give each its own memory")


@cache
def _field_names(record: Any) -> tuple[str, ...]:
    # Of a table's batch, samplers read what any batch has.
    kind: Any = Batch if issubclass(record, Batch) else record
    return tuple(field.name for field in fields(kind))


_LOGPROBS, _MASKS = tensor_fields(Logprobs), tensor_fields(SamplingMasks)
_PARTS = (Drafts, SampleResult, Logprobs, SamplingMasks)


def _tensors(path: str, record: Any) -> Iterator[tuple[str, Tensor]]:
    for name in _field_names(type(record)):  # type: ignore[arg-type]
        if isinstance(value := getattr(record, name), Tensor):
            yield f"{path}.{name}", value
        elif isinstance(value, _PARTS):
            yield from _tensors(f"{path}.{name}", value)


def _with_tensors(path: str, record: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    stand_in = object.__new__(type(record))
    values = vars(stand_in)
    values.update(vars(record))
    values.pop("_seal", None)
    for name in _field_names(type(record)):  # type: ignore[arg-type]
        if isinstance(value := getattr(record, name), Tensor):
            values[name] = change(f"{path}.{name}", value)
        elif isinstance(value, _PARTS):
            values[name] = _with_tensors(f"{path}.{name}", value, change)
    return stand_in


def _check_again(record: Any) -> None:
    """What was checked as the record was made: its tensors may have been reshaped since."""
    for name in _field_names(type(record)):  # type: ignore[arg-type]
        if isinstance(part := getattr(record, name), _PARTS):
            _check_again(part)
    if isinstance(record, Batch):
        record._check_tensors()
    else:
        record.__post_init__()
