"""Sampling masks: a row's bitmask first, and from that its count and its lowest ids."""

import triton
import triton.language as tl

from ..base.arguments import Masks
from ..base.bits import count_bits
from ..base.compact import compact_groups, listed_groups
from ..base.constants import GROUP
from ..base.order import Window, in_window, reaches
from ..base.primitives import i32, noinline
from ..rows.row import Row, fetch, load_maxima, values

PACKED_AT_A_TIME = tl.constexpr(4096)
_WORDS_AT_A_TIME = tl.constexpr(1024)


@triton.jit
def pack_flags(kept: tl.tensor) -> tl.tensor:
    """Pack the last axis, of eight flags."""
    return tl.sum(kept.to(tl.int32) << tl.arange(0, 8), len(kept.shape) - 1).to(tl.int8)


@noinline
def report_mask(
    index: tl.tensor, row: Row, window: Window, masks: Masks, SPEC: tl.constexpr
) -> None:
    tl.debug_barrier()
    size = tl.cdiv(row.vocab, 8)
    packed = masks.packed + index * size
    for start in range(0, size, PACKED_AT_A_TIME):
        place = start + tl.arange(0, PACKED_AT_A_TIME)
        tl.store(packed + place, 0, place < size)
    listed = compact_groups(row.listed, reaches(load_maxima(row, SPEC), window.stop))
    for done in range(0, listed, SPEC.span):
        group = listed_groups(row.listed, done, listed, SPEC.span)
        kept = in_window(values(row, group, fetch(row, group, SPEC), SPEC), group, window, True)
        byte = group[:, None] * (GROUP // 8) + tl.arange(0, 8)[None, :]
        tl.store(packed + byte, pack_flags(tl.reshape(kept, (kept.shape[0], 8, 8))), byte < size)
    tl.debug_barrier()
    list_ids(index, row.vocab, masks)
    tl.debug_barrier()


@triton.jit
def list_ids(index: tl.tensor, vocab: tl.tensor, masks: Masks) -> None:
    size = tl.cdiv(vocab, 8)
    packed, ids = masks.packed + index * size, masks.token_ids + index * masks.width
    count = i32(0)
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
