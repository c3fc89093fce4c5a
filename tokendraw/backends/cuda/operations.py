"""The backend's optional `commit` and `find_masks`."""

from functools import lru_cache

import torch
from torch import Tensor

from ...interface.commit import Commit
from ...interface.masks import SamplingMasks
from . import packing
from .kernels.masks import PACKED_AT_A_TIME
from .launch import Launch, address, address_or_null, launcher
from .variants import Variant, commit_variant


@lru_cache
def _commit_launcher(history: bool, penalties: bool, device: torch.device) -> Launch:
    return launcher(commit_variant(history, penalties), device)


def commit(given: Commit) -> None:
    state, tokens = given.state, given.tokens
    history = state is not None and state.history is not None
    launch = _commit_launcher(
        history, state is not None and state.counts is not None, tokens.device
    )
    entries = (
        *map(address_or_null, (given.steps, given.tickets, *given[3:])),
        tokens.shape[0],
        tokens.shape[1] if tokens.ndim == 2 else 1,
        given.row_slots.shape[0],
        state.config.vocab_size if state else 0,
        int(given.counts is not None),
        int(given.mask is not None),
    )
    launch(1, entries, packing.state(state))


def find_masks(logits: Tensor, rows: Tensor, out: SamplingMasks) -> None:
    if (count := rows.shape[0]) == 0:
        return
    logits = logits.resolve_neg()
    sources, masks = (address(rows), out.vocab_size), packing.masks(out)
    parts = -(-out.vocab_size // PACKED_AT_A_TIME.value)
    pack = launcher(Variant("pack_finite", dtype=logits.dtype), logits.device)
    pack(count * parts, (address(logits), *logits.stride()), sources, masks)
    launcher(Variant("list_ids"), logits.device)(count, sources, masks)
