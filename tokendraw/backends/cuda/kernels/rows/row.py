"""One row's logits as the stages see them: loaded by groups, and edited."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import Scratch
from ..base.constants import ALIGNED_GROUPS, CANDIDATES, GROUP, INF, THREADS, TRACE
from ..base.primitives import i32, tokens_of, widen
from ..base.spec import Spec
from .edits import Edits, apply_bans, apply_sparse_edits, fetch_counts


class Row(NamedTuple):
    logits: tl.tensor
    stride: tl.tensor
    vocab: tl.tensor
    start: tl.tensor  # the ids that it has logits for: all, unless SPEC.sliced
    stop: tl.tensor
    readable: tl.tensor  # `stop`, rounded up to whole vectors where those are loaded
    groups: tl.tensor
    summaries: tl.tensor  # where its run starts in each part of the scratch that goes by group
    maxima: tl.tensor  # that part of the scratch
    listed: tl.tensor
    candidates: tl.tensor
    edits: Edits


class Fetched(NamedTuple):
    logits: tl.tensor
    counts: tl.tensor


@triton.jit
def open_row(
    start: tl.tensor,
    offset: tl.tensor,
    column_stride: tl.tensor,
    index: tl.tensor,
    vocab: tl.tensor,
    scratch: Scratch,
    SPEC: tl.constexpr,
) -> Row:
    """A row without its edits."""
    if SPEC.aligned:
        # The rounding tells the compiler what the host has checked.
        logits, stride, readable = start + (offset >> 3) * 8, i32(1), tl.cdiv(vocab, 8) * 8
    else:
        logits, stride, readable = start + offset, column_stride.to(tl.int64), vocab
    groups = tl.cdiv(vocab, GROUP)
    summaries = index * (tl.cdiv(groups, ALIGNED_GROUPS) * ALIGNED_GROUPS)
    candidates = scratch.candidates + index * (CANDIDATES + TRACE * SPEC.traced)
    return Row(
        logits,
        stride,
        vocab,
        i32(0),
        vocab,
        readable,
        groups,
        summaries,
        scratch.maxima,
        scratch.listed + summaries,
        candidates,
        i32(0),
    )


@triton.jit
def note(row: Row, ROUTE: tl.constexpr, SPEC: tl.constexpr) -> None:
    """Record that the row takes a route, if the kernel is traced."""
    if SPEC.traced:
        tl.atomic_or(row.candidates + CANDIDATES, ROUTE)


@triton.constexpr_function
def is_open(route: int, spec: Spec) -> bool:
    return not route & spec.closed


@triton.jit
def row_view(row: Row, maxima: tl.tensor, edits: Edits) -> Row:
    return Row(
        row.logits,
        row.stride,
        row.vocab,
        row.start,
        row.stop,
        row.readable,
        row.groups,
        row.summaries,
        maxima,
        row.listed,
        row.candidates,
        edits,
    )


@triton.jit
def sliced(row: Row, start: tl.tensor, stop: tl.tensor, SPEC: tl.constexpr) -> Row:
    """A row whose first column is the id `start`, and that is -inf outside `start` to `stop`.

    If it is aligned, `start` is a multiple of 8, and so is `stop` unless it is ragged.
    """
    readable = stop
    if SPEC.aligned:
        start, readable = (start >> 3) * 8, tl.cdiv(stop, 8) * 8
    return Row(
        row.logits - (start if SPEC.aligned else start * row.stride),
        row.stride,
        row.vocab,
        start,
        stop,
        readable,
        row.groups,
        row.summaries,
        row.maxima,
        row.listed,
        row.candidates,
        row.edits,
    )


@triton.jit
def in_slice(place: tl.tensor, start: tl.tensor, stop: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return (place >= start) & (place < stop) if SPEC.sliced else place < stop


@triton.jit
def fetch_logits(row: Row, group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    token = tokens_of(group)
    place = row.logits + (token if SPEC.aligned else token * row.stride)
    return tl.load(place, in_slice(token, row.start, row.readable, SPEC), -INF)


@triton.jit
def fetch(row: Row, group: tl.tensor, SPEC: tl.constexpr) -> Fetched:
    """Start loading these groups, [groups, 64], for `values`. NO_GROUP loads nothing."""
    logits = fetch_logits(row, group, SPEC)
    return Fetched(
        logits, fetch_counts(row.edits, group, tokens_of(group)) if SPEC.penalties else logits
    )


@triton.jit
def unedited_values(
    row: Row, group: tl.tensor, fetched: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    x = widen(fetched)
    if SPEC.aligned and SPEC.ragged:
        left = row.stop - group * GROUP
        x = tl.where(tl.arange(0, GROUP)[None, :] < left[:, None], x, -INF)
    return x


@triton.jit
def values(row: Row, group: tl.tensor, fetched: Fetched, SPEC: tl.constexpr) -> tl.tensor:
    """Fetched logits in float32 and edited, with -inf past the vocabulary."""
    x = unedited_values(row, group, fetched.logits, SPEC)
    return _edited(row, group, tokens_of(group), x, fetched.counts, SPEC)


@triton.jit
def _edited(
    row: Row,
    group: tl.tensor,
    token: tl.tensor,
    x: tl.tensor,
    counts: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    if SPEC.sparse_edits:
        x = apply_sparse_edits(row.edits, group, token, x, counts, SPEC)
    if SPEC.bans:
        x = apply_bans(row.edits, group, token, x)
    return x


@triton.jit
def logits_of(row: Row, token: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The edited logits of a list of tokens, or of one. An id past the vocabulary gets -inf."""
    inside = in_slice(token, row.start, row.stop, SPEC)
    fetched = tl.load(row.logits + token * row.stride, inside, -INF)
    counts = fetch_counts(row.edits, token >> 6, token) if SPEC.penalties else fetched
    return _edited(row, token >> 6, token, widen(fetched), counts, SPEC)


@triton.jit
def load_summaries(
    part: tl.tensor, row: Row, stored: tl.tensor, other: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The row's run in a part of the scratch, or `other` throughout if it was not `stored`."""
    return summaries_of(part, row, tl.arange(0, SPEC.groups), stored, other, SPEC)


@triton.jit
def summaries_of(
    part: tl.tensor,
    row: Row,
    group: tl.tensor,
    stored: tl.tensor,
    other: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The same in another order, which moves groups only within runs of 256."""
    # Bounds that are known at compile time spare most runs a test, and the unused ones all work.
    place = tl.arange(0, SPEC.groups)
    inside = in_slice(group, row.start >> 6, tl.cdiv(row.stop, GROUP), SPEC)
    if not SPEC.sliced:
        inside |= place < SPEC.capacity - THREADS
    inside &= tl.zeros_like(place) + stored != 0
    loaded = tl.load(part + row.summaries + group, inside, other)
    return tl.where(place < SPEC.capacity, loaded, other)


@triton.jit
def load_maxima(row: Row, SPEC: tl.constexpr) -> tl.tensor:
    return load_summaries(row.maxima, row, True, -INF, SPEC)
