"""Draws from deferred logits through a head, and from any others as usual."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import Batch, Head, Sampler, SamplerConfig, SampleResult, create_head
from ..interface.quantised import can_screen
from .deferring import computed, defer, is_misaligned, pending

MOST_ROWS = 64  # no backend gains on a larger batch, so none is worth a copy of the weight
_thread = threading.local()


class KeptHead:
    """Keeps the latest head, as making one takes a pass over the weight. A copy starts empty."""

    def __init__(self, backend: str | None = None) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._head: Head | None = None
        self._form: object = None
        self._made_for: object = None
        self._version: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptHead, (self._backend,)

    def find(self, logits: Tensor, config: SamplerConfig) -> Head | None:
        """The head that would screen these logits, if there is one."""
        trace = pending(logits)
        if trace is None or (finish := trace.scale_and_cap()) is None:
            return None
        weight, bias, (rows, columns) = trace.weight, trace.bias, logits.shape
        fits = rows <= min(MOST_ROWS, config.max_rows) and columns >= config.vocab_size
        if not (fits and trace.dtype in config.dtypes and can_screen(weight, config)):
            return None
        form = weight.shape, weight.stride(), weight.dtype, weight.device
        made_for = id(weight), id(bias), trace.dtype, finish, config  # the head holds both
        version = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        with self._lock:
            if self._head and form == self._form and _is_past_its_gain(self._head, rows):
                return None  # and a head for this batch's config would be made in vain
            if self._head is None or (form, made_for) != (self._form, self._made_for):
                self._head = None  # so that there are never two copies
                self._head = create_head(
                    weight, config, bias=bias, scale=finish[0], soft_cap=finish[1],
                    dtype=trace.dtype, backend=self._backend,
                )  # fmt: skip
            elif version != self._version:
                self._head.refresh()
            self._form, self._made_for, self._version = form, made_for, version
            return self._head if rows <= self._head.screened_rows else None

    def expire(self) -> None:
        """The weight changes in a way that torch may not count. The next use copies it again."""
        with self._lock:
            self._version = None

    def sample(
        self,
        sampler: Sampler,
        logits: Tensor,
        batch: Batch,
        *,
        out: SampleResult | None = None,
        config: SamplerConfig | None = None,
    ) -> SampleResult:
        """What `sampler.sample` gives. `config` is the head's, if that is not the sampler's."""
        if (trace := pending(logits)) and (head := self.find(logits, config or sampler.config)):
            return head.sample(trace.hidden, batch, out=out)
        return sampler.sample(computed(logits), batch, out=out)


def _is_past_its_gain(head: Head, rows: int) -> bool:
    return 0 < head.screened_rows < min(rows, head.config.max_rows)


@contextmanager
def deferring(layer: nn.Module | None) -> Iterator[None]:
    """In this thread, have a layer that `prepare_layer` took defer its logits; or none."""
    earlier, _thread.layer = getattr(_thread, "layer", None), layer
    try:
        yield
    finally:
        _thread.layer = earlier


def is_deferring(layer: nn.Module) -> bool:
    return getattr(_thread, "layer", None) is layer


def prepare_layer(layer: nn.Module | None) -> bool:
    """False unless it is a plain linear layer. Outside `deferring`, it goes on as before."""
    if type(layer) is not nn.Linear:
        return False
    forward = vars(layer).setdefault("forward", partial(_forward, layer))
    if getattr(forward, "func", None) is not _forward:
        return False
    for parameter in layer.parameters():
        if type(parameter) is nn.Parameter and is_misaligned(parameter):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()
    return True


def restore_layer(layer: nn.Module | None) -> None:
    if layer is not None and getattr(vars(layer).get("forward"), "func", None) is _forward:
        del vars(layer)["forward"]


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if torch.compiler.is_compiling() or not is_deferring(layer):
        return nn.functional.linear(hidden, weight, bias)
    compute = partial(nn.functional.linear, hidden, weight, bias)
    return defer(weight, bias, hidden, weight.dtype, compute)
