"""Buffers of fixed shapes, into which each call is copied so that no graph sees its sizes."""

import torch
from torch import Tensor

from ...interface.batch import OPTIONAL_SETTINGS, PADDING_SLOT, Batch
from ...interface.config import SamplerConfig
from .runtime import bucket
from .words import HALF, Word, join

_CHUNK_LOGITS = 2**24
_LEAST_ROW_COST = 64  # the noise is computed for whole groups
_DEFAULTS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "sample_index": 0}


class Staging:
    """Holds a batch's settings, and up to `capacity` of its rows at a time."""

    @torch.inference_mode(False)  # the buffers are written in any mode
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        def filled(shape: tuple[int, ...], value: int, dtype: torch.dtype) -> Tensor:
            return torch.full(shape, value, dtype=dtype, device=device)

        fitting = _CHUNK_LOGITS // bucket(max(config.vocab_size, _LEAST_ROW_COST))
        rows = self.capacity = min(bucket(config.max_rows), fitting)
        slots = bucket(config.max_requests)
        self._logits = filled((rows, config.vocab_size), 0, torch.float32)
        self._slots = filled((rows,), PADDING_SLOT, torch.int64)
        self._steps = filled((rows,), 0, torch.int64)
        self._seed = filled((slots, 2), 0, torch.int32)
        self._defaults, self._settings = (
            {name: filled((slots,), _DEFAULTS[name], t) for name, t in OPTIONAL_SETTINGS.items()}
            for _ in range(2)
        )

    def load_settings(self, batch: Batch) -> None:
        count = len(batch.seed)
        self._seed[:count].copy_(batch.seed if batch.seed.ndim == 2 else _halves(batch.seed))
        self._settings["temperature"].fill_(-1)  # slots past the batch's own are INVALID
        for name, buffer in self._settings.items():
            given = getattr(batch, name)
            buffer[:count].copy_(self._defaults[name][:count] if given is None else given)

    def load_rows(
        self, logits: Tensor, slots: Tensor, steps: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The logits and the fields of a `Batch`, with padding rows up to the next bucket."""
        count, size = len(logits), bucket(len(logits))
        self._logits[:count].copy_(logits.float())
        self._slots.fill_(PADDING_SLOT)
        self._slots[:count].copy_(slots)
        self._steps[:count].copy_(steps)
        fields = (self._slots[:size], self._steps[:size], self._seed, *self._settings.values())
        return self._logits[:size], fields


def _halves(seed: Tensor) -> Tensor:
    """int64 seeds as int32 [slots, 2], with no cast that has to wrap."""
    quarters = []
    for _ in range(4):
        quarters.append((seed & HALF).int())
        seed = seed >> 16
    return torch.stack([join(Word(*quarters[:2])), join(Word(*quarters[2:]))], 1)
