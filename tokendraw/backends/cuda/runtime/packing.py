"""Turns the interface's records into the tuples of `base.arguments`, in their fields' order."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ....interface.batch import Batch
from ....interface.logprobs import Logprobs
from ....interface.masks import SamplingMasks
from ....interface.result import SampleResult
from ....interface.seals import derived
from ....interface.state import RequestState
from ....interface.verification import VerifyResult
from ....interface.watermark import Watermark
from ..kernels.base.arguments import DraftLogits, Masks, Reports, State
from .grid import Grid
from .launch import address, address_or_null

Arguments = tuple[Any, ...]


@cache
def _absent(record: Any) -> Arguments:
    return (0,) * len(record._fields)


def _addresses(tensors: tuple[Tensor | None, ...]) -> tuple[list[Any], int]:
    """Their addresses, and a bit for each one that is given."""
    addresses, given = [], 0
    for bit, tensor in enumerate(tensors):
        if tensor is None:
            addresses.append(0)
        else:
            addresses.append(address(tensor))
            given |= 1 << bit
    return addresses, given


def is_aligned(logits: Tensor, vocab_size: int) -> bool:
    """Whether every row is contiguous, starts on 16 bytes, and ends in a whole vector of 8."""
    shape, strides = logits.shape, logits.stride()
    if strides[-1] != 1 or shape[-1] < vocab_size + -vocab_size % 8 or logits.data_ptr() % 16:
        return False
    return (strides[0] % 8 == 0 or shape[0] == 1) and (strides[-2] % 8 == 0 or shape[-2] == 1)


def rows(batch: Batch, vocab_size: int, grid: Grid) -> Arguments:
    return (*derived(settings, batch), vocab_size, *grid)


def settings(batch: Batch) -> Arguments:
    """The start of `Rows`."""
    columns, given = _addresses(
        (batch.temperature, batch.top_k, batch.top_p, batch.min_p, batch.sample_index)
    )
    by_row = address(batch.slots), address(batch.steps), address(batch.seed)
    return (*by_row, *columns, given, batch.seed.shape[0])


def optional_inputs(batch: Batch) -> Arguments:
    drafts, grammar = batch.drafts, batch.grammar_mask
    tentative = (
        (drafts.tokens, drafts.owners, drafts.depths, drafts.counts) if drafts else (None,) * 4
    )
    addresses, given = _addresses(
        (
            batch.logprobs,
            batch.logprob_token_ids,
            grammar,
            batch.forced_tokens,
            batch.watermark_skip,
            *tentative,
        )
    )
    words = 0 if grammar is None else grammar.shape[1]
    return (*addresses, given, words, *(drafts.tokens.shape if drafts else (0, 0)))


def state(tensors: RequestState | None) -> Arguments:
    return _absent(State) if tensors is None else derived(_state, tensors)


def _state(tensors: RequestState) -> Arguments:
    config, spills = tensors.config, tensors.spills
    sizes = (
        config.max_history,
        0 if spills is None else spills.shape[1],
        config.max_banned_sequences,
    )
    addresses = [address_or_null(getattr(tensors, name)) for name in State._fields[: -len(sizes)]]
    return (*addresses, *sizes)


def results(out: SampleResult | VerifyResult) -> tuple[Arguments, Arguments, Arguments]:
    """The `Results`, `Reports` and `Masks` of the rows."""
    by_row = out if isinstance(out, SampleResult) else out.rows
    drawn = address(by_row.tokens), address(by_row.status)
    return drawn, reports(by_row.logprobs), masks(by_row.masks)


def featured(batch: Batch) -> tuple[Arguments, Arguments, Arguments]:
    """Its `settings`, `State` and `OptionalInputs`."""
    return settings(batch), state(batch.state), optional_inputs(batch)


def runs(batch: Batch) -> tuple[Arguments, Arguments]:
    """Its `OptionalInputs`, and the start of `Verdicts`."""
    assert batch.drafts is not None and batch.drafts.first_rows is not None
    return derived(featured, batch)[2], (address(batch.slots), address(batch.drafts.first_rows))


def verdicts(out: VerifyResult) -> tuple[int, Arguments, Arguments]:
    """The count of its requests, the `Results` of its rows, and its own part of `Verdicts`."""
    drawn = address(out.rows.tokens), address(out.rows.status)
    return out.counts.shape[0], drawn, tuple(map(address, (out.tokens, out.counts, out.status)))


def contexts(watermark: Watermark | None) -> Arguments:
    if watermark is None:
        return 0, 0, 0
    scope = watermark.deduplicate_contexts
    return watermark.context_width, int(scope != "none"), int(scope == "all")


def reports(out: Logprobs | None) -> Arguments:
    if out is None:
        return _absent(Reports)
    tensors = out.chosen, out.rank, out.top_ids, out.top, out.named, out.entropy
    return (*map(address_or_null, tensors), out.top.shape[1], out.named.shape[1])


def masks(out: SamplingMasks | None) -> Arguments:
    if out is None:
        return _absent(Masks)
    return address(out.counts), address(out.token_ids), address(out.packed), out.token_ids.shape[1]


def draft_logits(logits: Tensor | None, target_dtype: torch.dtype) -> Arguments:
    if logits is None:
        return _absent(DraftLogits)
    return address(logits), *logits.stride(), int(logits.dtype != target_dtype), 1
