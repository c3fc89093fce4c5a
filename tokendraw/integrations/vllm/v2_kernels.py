"""Small kernels that turn the V2 runner's batch into rows, and their results into its outputs."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

_BLOCK = tl.constexpr(32)


def _compiled_once(function: Callable[..., None]) -> Any:
    """No size or alignment gets a kernel of its own, which would compile while serving."""
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.annotation is tl.tensor]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


class Launcher:
    """Skips Triton's dispatch, which outlasts these kernels. Constants and dtypes must stay."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._compiled = kernel, None

    def __call__(self, programs: int, *arguments: Any) -> None:
        if self._compiled is None:  # which it stays in the interpreter
            self._compiled = self._kernel[(programs,)](*arguments, num_warps=1)
        else:
            self._compiled[programs, 1, 1](*arguments)


@_compiled_once
def lay_out_rows(
    idx_mapping: tl.tensor,
    cu_num_logits: tl.tensor,
    seq_lens: tl.tensor,
    prefill_lens: tl.tensor,
    has_prefill: tl.tensor,
    input_ids: tl.tensor,
    logits_indices: tl.tensor,
    invalid_drafts: tl.tensor,
    has_invalid_drafts: tl.tensor,
    layout: tl.tensor,
    drafts: tl.tensor,
    MAX_ROWS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    DEPTHS: tl.constexpr,
) -> None:
    """A program for each request. `layout` is [4, MAX_ROWS]: slots, steps, owners and depths."""
    request, depth = tl.program_id(0), tl.arange(0, DEPTHS)
    slot, length = tl.load(idx_mapping + request), tl.load(seq_lens + request)
    first = tl.load(cu_num_logits + request)
    count = tl.load(cu_num_logits + request + 1) - first
    prefill = tl.load(prefill_lens + slot, has_prefill != 0, 0)  # it is in the host's memory
    row, exists = first + depth, depth < count
    tl.store(layout + row, tl.where(length < prefill, -1, slot), exists)
    tl.store(layout + MAX_ROWS + row, length - count + 1 + depth, exists)
    if MAX_DRAFTS > 0:
        tl.store(layout + 2 * MAX_ROWS + row, request, exists)
        tl.store(layout + 3 * MAX_ROWS + row, depth, exists)
        # A row's draft is the next row's input. Those scheduled within a prefill only fill space.
        wanted = tl.where(length - count >= prefill, count - 1, 0)
        invalid = tl.load(invalid_drafts + row + 1, depth < wanted * has_invalid_drafts, 0)
        drafted = (depth < wanted) & (invalid == 0)
        draft = tl.load(input_ids + tl.load(logits_indices + row + 1, drafted, 0), drafted, -1)
        tl.store(drafts + request * MAX_DRAFTS + depth, draft, depth < MAX_DRAFTS)


@_compiled_once
def accept_drafts(
    cu_num_logits: tl.tensor,
    layout: tl.tensor,
    drafts: tl.tensor,
    tokens: tl.tensor,
    sampled: tl.tensor,
    width: tl.tensor,
    num_sampled: tl.tensor,
    num_rejected: tl.tensor,
    MAX_DRAFTS: tl.constexpr,
    DEPTHS: tl.constexpr,
) -> None:
    """A program for each request, which goes on for as long as its rows drew its drafts.

    Unlike in `verify`, a row that failed gives its token 0: vLLM has no status to stop on.
    """
    request, depth = tl.program_id(0), tl.arange(0, DEPTHS)
    first = tl.load(cu_num_logits + request)
    rows = tl.load(cu_num_logits + request + 1) - first
    token = tl.load(tokens + first + depth, depth < rows, 0)
    draft = tl.load(drafts + request * MAX_DRAFTS + depth, depth + 1 < rows, -1)
    count = tl.min(tl.where(token != draft, depth, DEPTHS), 0) + 1
    past_prefill = tl.load(layout + first) >= 0
    tl.store(sampled + request * width + depth, token, depth < width)
    tl.store(num_sampled + request, tl.where(past_prefill, count, 0))
    tl.store(num_rejected + request, tl.where(past_prefill, rows - count, 0))


@_compiled_once
def list_logprobs(
    layout: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    rank: tl.tensor,
    top_ids: tl.tensor,
    top: tl.tensor,
    named_ids: tl.tensor,
    named: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    VOCAB: tl.constexpr,
    MAX_TOP: tl.constexpr,
    MAX_NAMED: tl.constexpr,
) -> None:
    """A program for each row: its token, and then `width` named ids or likeliest ones."""
    row = tl.program_id(0).to(tl.int64)
    token, logprob, place = tl.load(tokens + row), tl.load(chosen + row), tl.load(rank + row)
    ids, scores = ids + row * (width + 1), scores + row * (width + 1)
    tl.store(ids, token)
    tl.store(scores, logprob)
    tl.store(ranks + row, tl.where(logprob == float("-inf"), VOCAB, place))

    own_ids = named_ids + tl.maximum(tl.load(layout + row), 0) * MAX_NAMED
    own_scores, room = named + row * MAX_NAMED, tl.full((), MAX_NAMED, tl.int32)
    if tl.load(own_ids) < 0:
        own_ids, own_scores = top_ids + row * MAX_TOP, top + row * MAX_TOP
        room = tl.full((), MAX_TOP, tl.int32)
    listed = tl.zeros((), tl.int32)
    for start in range(0, width, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        found = tl.load(own_ids + column, column < tl.minimum(width, room), -1)
        score = tl.load(own_scores + column, found >= 0, float("-inf"))
        tl.store(ids + 1 + column, found, found >= 0)
        tl.store(scores + 1 + column, score, column < width)
        listed += tl.sum((found >= 0).to(tl.int32), 0)
    _fill_up(ids + 1, own_ids, listed, width, token, VOCAB)


@triton.jit
def _fill_up(
    ids: tl.tensor,
    taken_ids: tl.tensor,
    taken: tl.tensor,
    width: tl.tensor,
    token: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """After a short list come the lowest other ids. vLLM keys them, so a repeat would hide one."""
    filled, start = taken, tl.zeros((), tl.int32)
    while filled < width:
        candidate = start + tl.arange(0, _BLOCK)
        free = candidate != token
        for place in range(taken):
            free &= candidate != tl.load(taken_ids + place)
        column = filled + tl.cumsum(free.to(tl.int32), 0) - 1
        tl.store(ids + column, tl.minimum(candidate, VOCAB - 1), free & (column < width))
        filled += tl.sum(free.to(tl.int32), 0)
        start += _BLOCK
