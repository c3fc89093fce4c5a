"""A sampler with what feeds it, and the few of those that are kept from call to call."""

import os
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from itertools import count
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import Batch
from ..interface.config import SamplerConfig
from ..interface.params import SamplingParams
from ..registry.discovery import list_backends
from ..registry.selection import FORCING_VARIABLE, create_sampler
from ..requests.table import RequestTable
from .packed import PackedBatch
from .row_tensors import batch_fields

_MOST_KITS, _MOST_BYTES = 32, 64 * 2**20
# Only these are quick enough for the set-up to matter, and on devices whose streams we know.
_WORTH_KEEPING = ("tokendraw.backends.cpu.", "tokendraw.backends.cuda.")
_FROM_TABLE = ("state", "logprobs", "logprob_token_ids")

_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active


class Kit:
    """Serves the calls of one config, one at a time. It has a slot for each row.

    Attributes:
        is_free: False from `take` until its taker has sampled. So a call that is cut short, or
            that a fork leaves behind, never hands on a kit that is half filled.
    """

    def __init__(
        self, device: torch.device, config: SamplerConfig, backend: str | None, may_keep: bool
    ) -> None:
        self.config, self.backends, self._backend = config, list_backends(), backend
        self.sampler = create_sampler(device, config, backend=backend)
        self.size = _most_bytes(config)
        self.is_kept = (
            may_keep
            and self.size <= _MOST_BYTES // 2
            and type(self.sampler).__module__.startswith(_WORTH_KEEPING)
        )
        self.is_free, self.last_used = False, next(_clock)
        self._packed: PackedBatch | None = None
        self._table: RequestTable | None = None
        self._admitted: Batch | None = None
        self._unchanged: list[SamplingParams] | None = None

    def batch(self, rows: int, settings: dict[str, Any]) -> Batch:
        """For a call with no optional feature."""
        if self.is_kept:
            return (self._packed or self._pack(rows)).fill(settings, {})
        device = self.sampler.device
        return Batch(
            slots=torch.arange(rows, device=device), **batch_fields(settings, rows, device)
        )

    def batch_of(
        self,
        params: list[SamplingParams],
        prompts: list[np.ndarray],
        outputs: list[np.ndarray],
        settings: dict[str, Any],
        by_row: dict[str, Any],
    ) -> Batch:
        """`settings` override those of the requests."""
        rows, device = len(params), self.sampler.device
        if (table := self._table) is None:
            table = self._table = RequestTable(self.config, device, backend=self._backend)
        if not self.is_kept:
            batch = table.batch(list(map(table.add, params, prompts, outputs)), **by_row)
            fields = batch_fields(settings, rows, device)
            return replace(batch, **fields) if rows else batch
        # Without state, the table holds nothing of a request but the logprobs that it asks for.
        if self._unchanged is None or params != self._unchanged:
            for slot in range(len(table)):
                table.remove(slot)
            slots = list(map(table.add, params, prompts, outputs))
            table._staging.send()  # all that we need of `batch`, after the first
            self._admitted = self._admitted or table.batch(slots)
            self._unchanged = params if self._admitted.state is None else None
        return (self._packed or self._pack(rows)).fill(settings, by_row)

    def _pack(self, rows: int) -> PackedBatch:
        fields = {name: getattr(self._admitted, name, None) for name in _FROM_TABLE}
        self._packed = PackedBatch(rows, self.sampler.device, fields)
        return self._packed


_kits: dict[Hashable, Kit] = {}
_clock = count()


@lru_cache
def plain_config(vocab_size: int, rows: int, dtype: torch.dtype) -> SamplerConfig:
    return SamplerConfig(vocab_size=vocab_size, max_requests=max(rows, 1), dtypes=(dtype,))


def take(logits: Tensor, rows: int, config: SamplerConfig, backend: str | None) -> Kit:
    """A kit that no other call has, and that earlier calls used only on the current stream.

    It is found again by the very `config`, as comparing two would take a tenth of a call.
    """
    index, stream = logits.get_device(), None
    # Under a mode or a transform, or in a graph, new tensors are not ours to keep.
    if rows and not (_dispatch_modes() or _is_transforming()):
        stream = 0 if logits.is_cpu else _cuda_stream(index) if logits.is_cuda else None
    if stream is None or not (backend is None or type(backend) is str):
        return Kit(logits.device, config, backend, may_keep=False)
    key = get_ident(), index, stream, id(config), backend, os.environ.get(FORCING_VARIABLE)
    kit = _kits.get(key)
    if kit is not None and kit.is_free and kit.backends == list_backends():
        kit.is_free, kit.last_used = False, next(_clock)
        return kit
    kit = Kit(logits.device, config, backend, may_keep=True)
    if kit.is_kept:
        _kits[key] = kit
        _drop_oldest()
    return kit


def _cuda_stream(index: int) -> int | None:
    """None while it is being captured."""
    if index != torch._C._cuda_getDevice():  # torch tells of a capture on the current device
        with torch.cuda.device(index):
            return _cuda_stream(index)
    if torch._C._cuda_isCurrentStreamCapturing():
        return None
    return torch._C._cuda_getCurrentRawStream(index)


def _drop_oldest() -> None:
    """A kit that is in use lives on until its call ends."""
    total = 0
    latest_first = sorted(_kits.copy().items(), key=lambda item: -item[1].last_used)
    for place, (key, kit) in enumerate(latest_first):
        total += kit.size
        if place >= _MOST_KITS or total > _MOST_BYTES:
            _kits.pop(key, None)


def _most_bytes(config: SamplerConfig) -> int:
    """An upper bound on a kit's memory, on either backend."""
    rows, vocab_size = config.max_requests, config.vocab_size
    if not config.features:
        return rows * (2**15 + vocab_size // 4)
    request = 2**15 + 12 * vocab_size + 12 * config.max_history + 128 * config.max_banned_sequences
    return 2**20 + (rows + 1) * request
