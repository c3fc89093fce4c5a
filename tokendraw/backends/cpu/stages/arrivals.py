"""Writes new requests into their slots, as `admit_with_torch` does."""

import numpy as np

from ....interface.admission import Word
from ....interface.limits import (
    GROUP,
    MAX_BREAKER_SEQUENCES,
    MAX_CLOSING,
    MAX_MATCH,
    MAX_SEQUENCE,
    MAX_SPARED,
)
from ....interface.state import COUNT_MASK, MAX_RAISED, Integer, Real, Uses
from ..kernels.records import State
from ..simd.lanes import full, store
from ..simd.native import Pointer, address_of, advance, compiled, outlined, pointer
from ..simd.structs import Int32s, Int64s, caster, struct

_REALS, _INTEGERS = len(Real), len(Integer)
_BREAKER_WORDS = MAX_BREAKER_SEQUENCES * MAX_SEQUENCE


@struct
class AdmitCall:
    """The `SlotTensors`, with floats as their bits, and then the rest of an `Admissions`."""

    steps: Int64s
    tickets: Int64s
    seed: Int32s
    temperature: Int32s
    top_p: Int32s
    min_p: Int32s
    top_k: Int32s
    sample_index: Int32s
    logprobs: Int32s
    named: Int32s
    named_width: int
    message: Int32s
    requests: int
    state: State


_as_call = caster(AdmitCall)


def admit_requests(call_address: int) -> None:
    call = _as_call(call_address)
    for request in range(call.requests):
        record = advance(call.message, call.message[request])
        slot = np.int64(record[Word.SLOT.value])
        call.steps[slot], call.tickets[slot] = record[Word.STEP.value], record[Word.TICKET.value]
        call.seed[2 * slot] = record[Word.SEED_LOW.value]
        call.seed[2 * slot + 1] = record[Word.SEED_HIGH.value]
        call.temperature[slot] = record[Word.TEMPERATURE.value]
        call.top_p[slot], call.min_p[slot] = record[Word.TOP_P.value], record[Word.MIN_P.value]
        call.top_k[slot] = record[Word.TOP_K.value]
        call.sample_index[slot] = record[Word.SAMPLE_INDEX.value]
        if address_of(call.logprobs):
            call.logprobs[slot] = record[Word.LOGPROBS.value]
            for place in range(call.named_width):
                call.named[slot * call.named_width + place] = -1
            _copy(record, Word.NAMED.value, address_of(call.named), slot * call.named_width)
        if address_of(call.state.reals):
            _write_rows(record, call.state, slot)
        if address_of(call.state.counts):
            _write_counts(record, call.state, slot)
        if address_of(call.state.bias):
            _write_bias(record, call.state, slot)


@outlined
def _copy(record: Pointer, word: int, tensor_address: int, offset: int) -> None:
    source, target = advance(record, record[word - 1]), pointer(tensor_address, np.int32)
    for place in range(record[word] - record[word - 1]):
        target[offset + place] = source[place]


@outlined
def _mark(record: Pointer, word: int, bitmask: Pointer, value: bool) -> None:
    for place in range(record[word - 1], record[word]):
        group, bit = record[place] // GROUP, np.int64(1) << record[place] % GROUP
        bitmask[group] = bitmask[group] | bit if value else bitmask[group] & ~bit


@compiled
def _filled(bitmasks: Pointer, slot: int, groups: int, value: int) -> Pointer:
    bitmask = advance(bitmasks, slot * groups)
    for group in range(groups):
        bitmask[group] = value
    return bitmask


@compiled
def _write_rows(record: Pointer, state: State, slot: int) -> None:
    for word, tensor_address, width in (
        (Word.REALS.value, address_of(state.reals), _REALS),
        (Word.INTEGERS.value, address_of(state.integers), _INTEGERS),
        (Word.RAISED.value, address_of(state.raised), MAX_RAISED),
        (Word.SEQUENCES.value, address_of(state.sequences), state.max_sequences * MAX_SEQUENCE),
        (Word.MARKERS.value, address_of(state.markers), 2 * MAX_SEQUENCE),
        (Word.CLOSING.value, address_of(state.closing), MAX_CLOSING),
        (Word.BREAKER_SEQUENCES.value, address_of(state.breaker_sequences), _BREAKER_WORDS),
        (Word.SPARED.value, address_of(state.spared), MAX_SPARED),
        (Word.DRY_PENALTIES.value, address_of(state.dry_penalties), MAX_MATCH + 1),
        (Word.HISTORY.value, address_of(state.history), state.max_history + 1),
        (Word.SPILLS.value, address_of(state.spills), 2 * state.max_spills),
    ):
        _copy(record, word, tensor_address, slot * width)
    integers, groups = advance(state.integers, slot * _INTEGERS), state.groups
    integers[Integer.PROMPT_LENGTH.value] = record[Word.PROMPT_LENGTH.value]
    integers[Integer.SPILLS.value] = _length(record, Word.SPILLS.value) // 2
    if integers[Integer.USES.value] & Uses.BANNED.value:
        banned = _filled(
            state.banned, slot, groups, -1 if _length(record, Word.ALLOWED.value) else 0
        )
        _mark(record, Word.ALLOWED.value, banned, False)
        _mark(record, Word.BANNED.value, banned, True)
    if integers[Integer.MIN_TOKENS.value]:
        _mark(record, Word.STOPS.value, _filled(state.stops, slot, groups, 0), True)
    if integers[Integer.USES.value] & Uses.DRY.value:
        _mark(record, Word.BREAKERS.value, _filled(state.breakers, slot, groups, 0), True)


@compiled
def _write_counts(record: Pointer, state: State, slot: int) -> None:
    counts = advance(state.counts, slot * state.groups * GROUP)
    counted = advance(state.counted, slot * state.groups)
    for group in range(state.groups):
        if counted[group]:
            store(counts, group * GROUP, full(0, np.int16))
            counted[group] = 0
    history = advance(record, record[Word.HISTORY.value - 1])
    length, start = _length(record, Word.HISTORY.value), np.int64(record[Word.COUNTED_FROM.value])
    prompt_length = np.int64(record[Word.PROMPT_LENGTH.value])
    # A count may wrap around on its way, until its spill is taken out.
    for position in range(max(start, prompt_length), length):
        counts[history[position]] += 1
        counted[history[position] // GROUP] = 1
    spills = advance(record, record[Word.SPILLS.value - 1])
    for pair in range(_length(record, Word.SPILLS.value) // 2):
        counts[spills[2 * pair]] -= spills[2 * pair + 1]
    for position in range(start, min(prompt_length, length)):
        token = history[position]
        if token >= 0:
            counts[token] |= ~COUNT_MASK
            counted[token // GROUP] = 1
    last = advance(state.last_in_prompt, slot * (state.max_history + 1) + start)
    for place in range(_length(record, Word.LAST_IN_PROMPT.value)):
        last[place] = record[record[Word.LAST_IN_PROMPT.value - 1] + place]


@compiled
def _write_bias(record: Pointer, state: State, slot: int) -> None:
    bias = pointer(address_of(advance(state.bias, slot * state.groups * GROUP)), np.int32)
    biased = advance(state.biased, slot * state.groups)
    for group in range(state.groups):
        if biased[group]:
            store(bias, group * GROUP, full(0, np.int32))
            biased[group] = 0
    count = _length(record, Word.BIAS.value)
    for place in range(record[Word.BIAS_IDS.value - 1], record[Word.BIAS_IDS.value]):
        bias[record[place]], biased[record[place] // GROUP] = record[place + count], 1


@compiled
def _length(record: Pointer, word: int) -> int:
    return record[word] - record[word - 1]
