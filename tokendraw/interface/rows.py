"""A batch's settings, looked up for each row, for backends that are written in torch ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from .batch import PADDING_SLOT, Batch
from .limits import FLOAT32_MAX, MAX_COUNTER


class RowSettings(NamedTuple):
    """Each field has shape [rows, 1]. Padding and invalid rows hold the defaults."""

    temperature: Tensor  # float32
    top_k: Tensor  # int32, from 1 to vocab_size, which means off
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    seed_low: Tensor  # int32, as are the next three
    seed_high: Tensor
    sample_index: Tensor
    step: Tensor
    padding: Tensor  # bool
    invalid: Tensor  # bool, never set for padding


def row_settings(batch: Batch, vocab_size: int) -> RowSettings:
    """Gather and check the settings on their device, with no read back to the host."""
    index = batch.slots.clamp(0, batch.seed.shape[0] - 1)

    def gather(by_slot: Tensor | None, default: float, dtype: torch.dtype) -> Tensor:
        if by_slot is None:
            return torch.full(index.shape, default, dtype=dtype, device=index.device)
        return by_slot.detach().index_select(0, index)

    temperature = gather(batch.temperature, 1, torch.float32)
    top_k = gather(batch.top_k, 0, torch.int32)
    top_p = gather(batch.top_p, 1, torch.float32)
    min_p = gather(batch.min_p, 0, torch.float32)
    sample_index = gather(batch.sample_index, 0, torch.int32)
    seed = batch.seed.index_select(0, index)
    seed_low, seed_high = (seed[:, 0], seed[:, 1]) if seed.ndim == 2 else (seed, seed >> 32)

    def within(values: Tensor, high: float) -> Tensor:
        return (values >= 0) & (values <= high)

    valid = (index == batch.slots) & within(batch.steps, MAX_COUNTER) & (sample_index >= 0)
    valid &= within(temperature, FLOAT32_MAX) & within(top_p, 1) & within(min_p, 1) & (top_k >= -1)
    padding = batch.slots == PADDING_SLOT
    columns = (
        temperature.masked_fill(~valid, 1),
        top_k.masked_fill(~valid | (top_k <= 0), vocab_size).clamp(max=vocab_size),
        top_p.masked_fill(~valid, 1),
        min_p.masked_fill(~valid, 0),
        seed_low.int(),
        seed_high.int(),
        sample_index.masked_fill(~valid, 0),
        batch.steps.masked_fill(~valid, 0).int(),
        padding,
        ~valid & ~padding,
    )
    return RowSettings(*(column.view(-1, 1) for column in columns))
