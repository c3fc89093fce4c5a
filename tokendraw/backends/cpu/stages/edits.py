"""A view of the logits with a row's edits applied as each group is opened.

Only the groups that an edit touches have their maxima taken again. The arithmetic is float32,
one rounded operation at a time, as in the reference.
"""

import numpy as np

from ....interface.limits import GROUP
from ....interface.state import COUNT_MASK, Integer, Real, Uses
from ..kernels.records import NO_TOKEN, Call, Draw, as_call, as_draw, as_row
from ..kernels.row import open_group
from ..simd.lanes import Lanes, convert, full, highest, lane_numbers, load, store, where
from ..simd.native import address_of, advance, inlined, invoke, pointer, prefetch
from ..simd.predicates import count, from_bits, true_lanes
from .history import token_at

BIASED, COUNTED, REPEATED = 1, 2, 4  # the bits of `Edits.kinds`
ALL_BANNED = -1
_LOOKAHEAD = 32  # groups; a slot's counts are seldom in the cache, and are read in no pattern


def edit(call_address: int, draw_address: int) -> int:
    """Make `draw.edited` the row to sample from. Return 1 if it holds a NaN."""
    call, draw = as_call(call_address), as_draw(draw_address)
    edits, row = draw.edits, draw.edited
    collect_edits(call, draw)
    kinds, banned, maxima = edits.kinds, edits.banned, row.maxima
    for block in range(0, row.groups, GROUP):
        store(maxima, block, load(draw.raw.maxima, block))
    for group in range(row.groups):
        if group + _LOOKAHEAD < row.groups and kinds[group + _LOOKAHEAD] & COUNTED:
            prefetch(address_of(advance(edits.counts, (group + _LOOKAHEAD) * GROUP)))
            prefetch(address_of(advance(edits.counts, (group + _LOOKAHEAD) * GROUP + GROUP // 2)))
        if banned[group] == ALL_BANNED:
            maxima[group] = -np.inf
        elif kinds[group] or banned[group] or draw.raw_has_nan:
            logits = open_group(row, group)
            if count(logits == logits) < GROUP:
                return 1
            maxima[group] = highest(logits)
        else:
            continue
        draw.unfiltered = row
    return 0


@inlined
def collect_edits(call: Call, draw: Draw) -> None:
    edits, groups = draw.edits, draw.raw.groups
    kinds, banned = edits.kinds, edits.banned
    for group in range(groups):
        kinds[group], banned[group] = 0, 0
    edits.forced = call.forced[draw.index] if address_of(call.forced) else NO_TOKEN
    if call.stages.constrain:
        invoke(call.stages.constrain, call, draw)
    if edits.forced != NO_TOKEN:
        for group in range(groups):
            banned[group] = ALL_BANNED
        banned[edits.forced // GROUP] = ~(1 << edits.forced % GROUP)
        return
    if address_of(call.grammar):
        allowed = advance(call.grammar, draw.index * call.grammar_width)
        halves = pointer(address_of(banned), np.int32)
        for word in range((draw.raw.vocab_size + 31) // 32):
            halves[word] |= ~allowed[word]
    _find_adjustments(call, draw)
    if draw.uses & Uses.DRY.value:
        invoke(call.stages.dry, call, draw)


@inlined
def _find_adjustments(call: Call, draw: Draw) -> None:
    edits, state, history, slot = draw.edits, call.state, draw.history, draw.slot
    kinds, groups = edits.kinds, state.groups
    if draw.uses & Uses.BIAS.value:
        edits.bias = advance(state.bias, slot * groups * GROUP)
        biased = advance(state.biased, slot * groups)
        for group in range(groups):
            kinds[group] |= BIASED if biased[group] else 0
    if draw.uses & Uses.PENALTIES.value:
        edits.counts = advance(state.counts, slot * groups * GROUP)
        edits.spills = advance(state.spills, slot * state.max_spills * 2)
        edits.last_in_prompt = advance(state.last_in_prompt, slot * (state.max_history + 1))
        counted = advance(state.counted, slot * groups)
        for group in range(groups):
            kinds[group] |= COUNTED if counted[group] else 0
        for position in range(history.committed, history.length):
            kinds[token_at(history, position) // GROUP] |= COUNTED


def read_edited(row_address: int, first_group: int, length: int) -> int:
    draw = as_draw(as_row(row_address).draw)
    edits, opened = draw.edits, draw.raw.opened
    invoke(draw.raw.read, draw.raw, first_group, length)
    for group in range(first_group, first_group + length):
        kinds, banned = edits.kinds[group], edits.banned[group]
        if not (kinds or banned):
            continue
        values = advance(opened, (group - first_group) * GROUP)
        logits = load(values, 0) if edits.forced == NO_TOKEN else full(0, np.float32)
        if kinds & BIASED:
            bias = load(edits.bias, group * GROUP)
            logits = where(bias == -np.inf, -np.inf, logits + bias)  # a ban, even of +inf or NaN
        if kinds & COUNTED:
            logits = _penalise(draw, group, logits)
        store(values, 0, logits)
        if kinds & REPEATED:
            repeats = advance(edits.repeats, group * GROUP)
            for lane in true_lanes(load(repeats, 0) > 0):
                values[lane] -= edits.dry_penalties[repeats[lane]]
        if banned:
            store(values, 0, where(from_bits(banned), -np.inf, load(values, 0)))
    return 0


@inlined
def _penalise(draw: Draw, group: int, logits: Lanes) -> Lanes:
    """The stored counts, brought up to date with the spills and with the tentative tokens."""
    edits, history, integers, reals = draw.edits, draw.history, draw.integers, draw.reals
    entries = convert(load(edits.counts, group * GROUP), np.int32)
    counts, tokens = entries & COUNT_MASK, lane_numbers() + group * GROUP
    for spill in range(integers[Integer.SPILLS.value]):
        if edits.spills[2 * spill] // GROUP == group:
            counts = where(
                tokens == edits.spills[2 * spill], counts + edits.spills[2 * spill + 1], counts
            )
    for position in range(history.committed, history.length):
        counts = where(tokens == token_at(history, position), counts + 1, counts)
        leaving = position - integers[Integer.PENALTY_WINDOW.value]
        if leaving >= integers[Integer.PROMPT_LENGTH.value]:
            counts = where(tokens == token_at(history, leaving), counts - 1, counts)
        elif leaving >= 0 and edits.last_in_prompt[leaving]:
            entries = where(tokens == token_at(history, leaving), 0, entries)
    shrunk = logits * reals[Real.INVERSE_REPETITION.value]
    repeated = where(logits > 0, shrunk, logits * reals[Real.REPETITION.value])
    logits = where((entries < 0) | (counts > 0), repeated, logits)
    logits = logits - convert(counts, np.float32) * reals[Real.FREQUENCY.value]
    return where(counts > 0, logits - reals[Real.PRESENCE.value], logits)
