"""The backend's optional operations."""

from functools import lru_cache

import torch
from torch import Tensor

from ...interface.admission import Admissions
from ...interface.commit import Commit
from ...interface.masks import SamplingMasks
from ...interface.upload import upload, uploaded
from .kernels.admit import PARTS
from .kernels.reports.masks import PACKED_AT_A_TIME
from .runtime import packing
from .runtime.launch import Launch, address, address_or_null, launcher
from .runtime.variants import Variant, commit_variant


@lru_cache
def _admit_launcher(device: torch.device, ptx: bool) -> Launch:
    return launcher(Variant("admit"), device, ptx)


def admit(given: Admissions, ptx: bool) -> None:
    message, requests, inbox, by_slot, state = given
    if len(message) <= inbox.shape[0]:
        upload(inbox[: len(message)], message)
    else:
        inbox = uploaded(message, inbox.device)
    named = by_slot.logprob_token_ids
    arguments = (
        address(inbox),
        *map(address_or_null, by_slot),
        -1 if named is None else named.shape[1],
        0 if state is None else state.config.vocab_size,
        int(state is not None and state.counts is not None),
        int(state is not None and state.bias is not None),
    )
    _admit_launcher(inbox.device, ptx)(requests * PARTS.value, arguments, packing.state(state))


@lru_cache
def _commit_launcher(history: bool, penalties: bool, device: torch.device, ptx: bool) -> Launch:
    return launcher(commit_variant(history, penalties), device, ptx)


def commit(given: Commit, ptx: bool) -> None:
    state, tokens = given.state, given.tokens
    history = state is not None and state.history is not None
    launch = _commit_launcher(
        history, state is not None and state.counts is not None, tokens.device, ptx
    )
    entry_steps = getattr(given, "entry_steps", None)
    entries = (
        *map(address_or_null, (given.steps, given.tickets, *given[3:], entry_steps)),
        tokens.shape[0],
        tokens.shape[1] if tokens.ndim == 2 else 1,
        given.row_slots.shape[0],
        state.config.vocab_size if state else 0,
        int(given.counts is not None),
        int(given.mask is not None),
        int(entry_steps is not None),
    )
    launch(1, entries, packing.state(state))


def find_masks(logits: Tensor, rows: Tensor, out: SamplingMasks, ptx: bool) -> None:
    if (count := rows.shape[0]) == 0:
        return
    logits = logits.resolve_neg()
    sources, masks = (address(rows), out.vocab_size), packing.masks(out)
    parts = -(-out.vocab_size // PACKED_AT_A_TIME.value)
    pack = launcher(Variant("pack_finite", dtype=logits.dtype), logits.device, ptx)
    pack(count * parts, (address(logits), *logits.stride()), sources, masks)
    launcher(Variant("list_ids"), logits.device, ptx)(count, sources, masks)
