"""A slice as a `Row` under global ids, which is -inf wherever another rank has the logits."""

import numpy as np

from ....interface.batch import PADDING_SLOT
from ....interface.keys import HAS_NAN, IS_INVALID, NOTHING
from ....interface.limits import GROUP
from ..kernels.entry import read_settings
from ..kernels.records import NO_TOKEN, Call, Draw, Row, as_row
from ..kernels.row import Cutoff, nth_tie, open_group, peak_logit
from ..simd.lanes import full, highest, load, store
from ..simd.native import address_of, advance, compiled, invoke
from ..simd.predicates import count
from ..stages.edits import ALL_BANNED, collect_edits
from ..stages.filters import drop_head
from .records import Held, Task, as_held, from_key, to_key


def read_slice(row_address: int, first_group: int, length: int) -> int:
    row = as_row(row_address)
    held = as_held(row.logits)
    part = held.part
    for offset in range(length):
        first, target = (first_group + offset) * GROUP, advance(row.opened, offset * GROUP)
        skipped = max(held.start - first, 0)
        part.vocab_size = min(held.stop - first, GROUP) - skipped
        if part.vocab_size <= 0:
            store(target, 0, full(-np.inf, np.float32))
            continue
        part.logits = held.logits + (first + skipped - held.start) * held.column_bytes
        part.opened = target
        invoke(part.read, part, 0, 1)
        for lane in range(GROUP - 1 if skipped else -1, -1, -1):
            target[lane] = target[lane - skipped] if lane >= skipped else -np.inf
    return 0


@compiled
def scan_slice(call: Call, draw: Draw, task: Task) -> None:
    held, stages, wanted = as_held(draw.raw.logits), call.stages, call.logprobs.wanted
    held.failure = NOTHING if call.slots[draw.index] == PADDING_SLOT else IS_INVALID
    if not read_settings(call, draw) or (stages.admit and not invoke(stages.admit, call, draw)):
        return
    if address_of(wanted) and not -1 <= wanted[draw.slot] <= call.logprobs.top_width:
        return
    source, part, raw = call.source, held.part, draw.raw
    held.logits, held.column_bytes = (
        source.logits + draw.index * source.row_bytes,
        task.column_bytes,
    )
    part.read, part.stride = source.read, source.stride

    # The scan takes whole groups, so one that the slice begins within is opened instead.
    whole = -(-held.start // GROUP)
    has_nan = whole * GROUP > held.start and _reopen(raw, whole - 1)
    part.vocab_size = held.stop - whole * GROUP
    if part.vocab_size > 0:
        part.logits = held.logits + (whole * GROUP - held.start) * held.column_bytes
        part.groups = -(-part.vocab_size // GROUP)
        part.opened, part.maxima = raw.opened, advance(raw.maxima, whole)
        has_nan |= invoke(source.scan, part) != 0
    draw.unfiltered = raw
    if stages.edit:
        has_nan = _edit(call, draw, held, has_nan)
    held.failure = HAS_NAN if has_nan else 0


@compiled
def _edit(call: Call, draw: Draw, held: Held, raw_has_nan: bool) -> bool:
    """As the `edit` stage, for the slice's groups alone."""
    edits, row = draw.edits, draw.edited
    collect_edits(call, draw)
    if edits.forced != NO_TOKEN and not held.start <= edits.forced < held.stop:
        edits.banned[edits.forced // GROUP] = ALL_BANNED  # two ranks can share its group
    for block in range(0, row.groups, GROUP):
        store(row.maxima, block, load(draw.raw.maxima, block))
    for group in range(held.start // GROUP, -(-held.stop // GROUP)):
        if edits.banned[group] == ALL_BANNED:
            row.maxima[group] = -np.inf
        elif not (edits.kinds[group] or edits.banned[group] or raw_has_nan):
            continue
        elif _reopen(row, group):
            return True
        draw.unfiltered = row
    return False


@compiled
def _reopen(row: Row, group: int) -> bool:
    """Take a group's maximum, unless it has a NaN, and return whether it has."""
    logits = open_group(row, group)
    has_nan = count(logits == logits) < GROUP
    row.maxima[group] = np.inf if has_nan else highest(logits)
    return has_nan


@compiled
def enter(draw: Draw, first: int, last: int) -> bool:
    """Make the slice's part of a window a prefix of `draw.row`, and return whether it has one."""
    if as_held(draw.raw.logits).failure or first <= NOTHING:
        return False
    draw.row, draw.peak = draw.unfiltered, peak_logit(draw.unfiltered)
    if draw.peak == -np.inf:
        return False
    draw.first = nth_tie(draw.row, draw.peak, np.int64(1))
    if to_key(draw.peak, draw.first) > first:
        head = from_key(first)
        drop_head(draw, Cutoff(head.logit, head.token - 1))
    return to_key(draw.peak, draw.first) >= last
