"""Recorded masks of either form, unpacked a few rows at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..interface.masks import SamplingMasks, unpack_masks
from ..interface.memory import has_values, values_of
from .lists import MaskLists

Supports = Callable[[slice], Tensor]  # rows -> bool [rows, vocab_size]


def supports_of(masks: SamplingMasks | MaskLists, tokens: Tensor, vocab_size: int) -> Supports:
    """Raises `ValueError` unless `masks` fit the flat `tokens`."""
    if isinstance(masks, MaskLists):
        return _from_lists(masks, tokens, vocab_size)
    if not isinstance(masks, SamplingMasks):
        raise ValueError(f"masks must be SamplingMasks or MaskLists, not {type(masks).__name__}")
    if (len(masks.counts), masks.vocab_size) != (len(tokens), vocab_size):
        raise ValueError(
            f"masks have {len(masks.counts)} rows and vocab_size={masks.vocab_size}, "
            f"but there are {len(tokens)} tokens and vocab_size={vocab_size}"
        )
    packed = values_of("masks.packed", masks.packed) if has_values(tokens) else masks.packed
    packed = packed.to(tokens.device, copy=True)  # a sampler may refill it before backward
    return lambda rows: unpack_masks(packed[rows], vocab_size)


def _from_lists(lists: MaskLists, tokens: Tensor, vocab_size: int) -> Supports:
    scored, device = (tokens >= 0).cpu().numpy(), tokens.device
    if scored.sum() != len(lists):
        raise ValueError(f"masks have {len(lists)} lists, but {scored.sum()} tokens are from 0 up")
    if (highest := lists.token_ids.max(initial=0)) >= vocab_size:
        raise ValueError(f"masks hold the id {highest}, outside vocab_size={vocab_size}")
    offsets = lists.offsets[np.concatenate([[0], np.cumsum(scored)])]  # now by row
    sizes = torch.tensor(np.diff(offsets), device=device)
    token_ids = torch.tensor(lists.token_ids, device=device)

    def supports(rows: slice) -> Tensor:
        ids = token_ids[offsets[rows.start] : offsets[rows.stop]]
        owners = torch.repeat_interleave(sizes[rows], output_size=len(ids))
        kept = torch.zeros(rows.stop - rows.start, vocab_size, dtype=torch.bool, device=device)
        kept[owners, ids] = True
        return kept

    return supports
