"""Sampling masks, from a row's support or from the finite ones among given logits."""

import numpy as np

from ....interface.limits import GROUP
from ..kernels.records import Masks, Row, as_call, as_draw
from ..kernels.row import kept, live_groups, open_group
from ..simd.native import advance, compiled
from ..simd.predicates import count, from_bits, to_bits, true_lanes
from ..simd.structs import Int64s, caster, struct
from .support import support


@struct
class MaskSearch:
    """The arguments of `write_finite_masks`."""

    row: Row
    logits: int  # address
    rows: int
    row_bytes: int
    sources: Int64s  # the row of logits for each mask
    count: int
    masks: Masks


_as_search = caster(MaskSearch)


def write_mask(call_address: int, draw_address: int) -> int:
    call, draw = as_call(call_address), as_draw(draw_address)
    _clear(call.masks, draw.index)
    if draw.drawn:
        cutoff = support(call, draw)
        for block in range(0, draw.row.groups, GROUP):
            for offset in true_lanes(live_groups(draw.row, cutoff, block)):
                group = block + offset
                bits = to_bits(kept(cutoff, open_group(draw.row, group), group))
                _append(call.masks, draw.index, group, bits)
    return 0


def write_finite_masks(search_address: int) -> None:
    search = _as_search(search_address)
    for index in range(search.count):
        _clear(search.masks, index)
        if 0 <= search.sources[index] < search.rows:
            search.row.logits = search.logits + search.sources[index] * search.row_bytes
            for group in range(search.row.groups):
                logits = open_group(search.row, group)
                bits = to_bits((logits > -np.inf) & (logits < np.inf))
                if bits:
                    _append(search.masks, index, group, bits)


@compiled
def _clear(masks: Masks, index: int) -> None:
    masks.counts[index] = 0
    token_ids = advance(masks.token_ids, index * masks.width)
    packed = advance(masks.packed, index * masks.packed_width)
    for place in range(masks.width):
        token_ids[place] = -1
    for place in range(masks.packed_width):
        packed[place] = 0


@compiled
def _append(masks: Masks, index: int, group: int, bits: int) -> None:
    """Add one group's kept tokens. Groups must come in ascending order."""
    start = group * (GROUP // 8)
    packed = advance(masks.packed, index * masks.packed_width + start)
    for place in range(min(GROUP // 8, masks.packed_width - start)):
        packed[place] = bits >> 8 * place & 0xFF
    listed = masks.counts[index]
    masks.counts[index] += count(from_bits(bits))
    for lane in true_lanes(from_bits(bits)):
        if listed >= masks.width:
            break
        masks.token_ids[index * masks.width + listed] = group * GROUP + lane
        listed += 1
