"""Sampling masks: a row's bitmask first, and from that its count and its lowest ids."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Int, Logits, Longs, Masks
from .bits import count_bits
from .primitives import GROUP, INF, shared, whole, widen
from .row import Row, Window, fetch, in_window, load_maxima, reaches, values
from .walk import list_groups, listed_groups

PACKED_AT_A_TIME = tl.constexpr(4096)
_WORDS_AT_A_TIME = tl.constexpr(1024)


class Sources(NamedTuple):
    rows: Longs  # of the logits, for each mask; -1 for none
    vocab: Int


@triton.jit
def _bytes_of(kept: tl.tensor) -> tl.tensor:
    """Pack the last axis, of eight flags."""
    return tl.sum(kept.to(tl.int32) << tl.arange(0, 8), len(kept.shape) - 1).to(tl.int8)


@shared
def report_mask(
    index: tl.tensor, row: Row, window: Window, masks: Masks, SPEC: tl.constexpr
) -> None:
    tl.debug_barrier()
    size = tl.cdiv(row.vocab, 8)
    packed = masks.packed + index * size
    for start in range(0, size, PACKED_AT_A_TIME):
        place = start + tl.arange(0, PACKED_AT_A_TIME)
        tl.store(packed + place, 0, place < size)
    listed = list_groups(row.listed, reaches(load_maxima(row, SPEC), window.stop))
    for done in range(0, listed, SPEC.span):
        group = listed_groups(row.listed, done, listed, SPEC.span)
        kept = in_window(values(row, group, fetch(row, group, SPEC), SPEC), group, window, True)
        byte = group[:, None] * (GROUP // 8) + tl.arange(0, 8)[None, :]
        tl.store(packed + byte, _bytes_of(tl.reshape(kept, (kept.shape[0], 8, 8))), byte < size)
    tl.debug_barrier()
    _list_ids(index, row.vocab, masks)
    tl.debug_barrier()


@triton.jit
def _list_ids(index: tl.tensor, vocab: tl.tensor, masks: Masks) -> None:
    size = tl.cdiv(vocab, 8)
    packed, ids = masks.packed + index * size, masks.token_ids + index * masks.width
    count = whole(0)
    for start in range(0, tl.cdiv(size, 4), _WORDS_AT_A_TIME):
        word = start + tl.arange(0, _WORDS_AT_A_TIME)
        bits = tl.zeros((_WORDS_AT_A_TIME,), tl.uint32)
        for part in tl.static_range(4):
            byte = tl.load(packed + word * 4 + part, word * 4 + part < size, 0)
            bits |= byte.to(tl.uint8, bitcast=True).to(tl.uint32) << 8 * part
        found = count_bits(bits)
        place = count + tl.cumsum(found, 0) - found
        count += tl.sum(found, 0)
        for _ in range(tl.max(tl.minimum(found, masks.width - place), 0)):
            rest = bits & (bits - 1)
            token = word * 32 + count_bits((bits ^ rest) - 1)
            tl.store(ids + place, token, (bits != 0) & (place < masks.width))
            bits, place = rest, place + 1
    tl.store(masks.counts + index, count)
    for start in range(count, masks.width, _WORDS_AT_A_TIME):
        unused = start + tl.arange(0, _WORDS_AT_A_TIME)
        tl.store(ids + unused, -1, unused < masks.width)


@triton.jit
def pack_finite_kernel(logits: Logits, sources: Sources, masks: Masks, SPEC: tl.constexpr) -> None:
    parts = tl.cdiv(sources.vocab, PACKED_AT_A_TIME)
    index, first = (
        (tl.program_id(0) // parts).to(tl.int64),
        tl.program_id(0) % parts * PACKED_AT_A_TIME,
    )
    source = tl.load(sources.rows + index)
    token = first + tl.arange(0, PACKED_AT_A_TIME)
    place = source * logits.row_stride + token.to(tl.int64) * logits.column_stride
    x = widen(tl.load(logits.start + place, token < tl.where(source >= 0, sources.vocab, 0), -INF))
    size, byte = tl.cdiv(sources.vocab, 8), first // 8 + tl.arange(0, PACKED_AT_A_TIME // 8)
    kept = tl.reshape(tl.abs(x) < INF, (PACKED_AT_A_TIME // 8, 8))
    tl.store(masks.packed + index * size + byte, _bytes_of(kept), byte < size)


@triton.jit
def list_ids_kernel(sources: Sources, masks: Masks, SPEC: tl.constexpr) -> None:
    _list_ids(tl.program_id(0).to(tl.int64), sources.vocab, masks)
