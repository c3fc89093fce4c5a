"""The kernels behind `masks_from_logits`."""

from typing import NamedTuple

import triton
import triton.language as tl

from .base.arguments import Int, Logits, Longs, Masks
from .base.constants import INF
from .base.primitives import widen
from .reports.masks import PACKED_AT_A_TIME, list_ids, pack_flags


class Sources(NamedTuple):
    rows: Longs  # of the logits, for each mask; -1 for none
    vocab: Int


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
    tl.store(masks.packed + index * size + byte, pack_flags(kept), byte < size)


@triton.jit
def list_ids_kernel(sources: Sources, masks: Masks, SPEC: tl.constexpr) -> None:
    list_ids(tl.program_id(0).to(tl.int64), sources.vocab, masks)
