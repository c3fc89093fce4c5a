"""A batch that is refilled at each call: its settings share one buffer, sent in one copy."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..interface.batch import OPTIONAL_SETTINGS, Batch
from ..interface.config import dtype_name
from ..interface.upload import upload
from .row_tensors import column, host_values

_DTYPES = {"slots": torch.int64, "step": torch.int64, "seed": torch.int64, **OPTIONAL_SETTINGS}
_FIELDS = {name: "steps" if name == "step" else name for name in _DTYPES}
_UNKNOWN = object()


class PackedBatch:
    """`fields` are the batch's further ones, which no call changes."""

    @torch.inference_mode(False)  # it is written in any mode
    def __init__(self, rows: int, device: torch.device, fields: dict[str, Any]) -> None:
        self._rows, self._device = rows, device
        sizes = [rows * dtype.itemsize for dtype in _DTYPES.values()]
        self._memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        self._is_remote = device.type != "cpu"
        self._host = np.zeros(sum(sizes), np.uint8) if self._is_remote else self._memory.numpy()
        self._columns: dict[str, np.ndarray] = {}
        tensors: dict[str, Any] = {}
        start = 0
        for (name, dtype), size in zip(_DTYPES.items(), sizes, strict=True):
            self._columns[name] = self._host[start : start + size].view(dtype_name(dtype))
            tensors[_FIELDS[name]] = self._memory[start : start + size].view(dtype)
            start += size
        self._columns["slots"][:] = np.arange(rows)
        self._held: dict[str, object] = dict.fromkeys(_DTYPES, _UNKNOWN)  # as it was given
        self._seeded = Batch(**tensors, **fields)
        fresh = torch.empty(rows, 2, dtype=torch.int32, device=device)
        self._unseeded = replace(self._seeded, seed=fresh)

    def fill(self, settings: dict[str, Any], fields: dict[str, Any]) -> Batch:
        """`settings` are as `sample` takes them. `fields` are for this call alone."""
        batch, held, written = self._seeded, self._held, False
        for name, value in settings.items():
            if value is held[name]:
                continue
            if value is None and name == "seed":
                batch = self._unseeded
                batch.seed.random_(-(2**31), 2**31 - 1)  # what `fresh_seed_words` draws
            elif (values := host_values(name, value, self._rows)) is None:
                fields = fields | {_FIELDS[name]: column(name, value, self._rows, self._device)}
            else:
                self._columns[name][:], written = values, True
                held[name] = _UNKNOWN if type(values) is list else value  # a list may change
        if written and self._is_remote:
            upload(self._memory, self._host.copy())
        return replace(batch, **fields) if fields else batch
