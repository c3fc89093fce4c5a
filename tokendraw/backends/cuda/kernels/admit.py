"""The kernel that writes new requests into their slots: `interface.admission` on the device."""

from typing import NamedTuple

import triton
import triton.language as tl

from .base.arguments import Int, Ints, Longs, State
from .base.constants import (
    COUNT_MASK,
    GROUP,
    INTEGER,
    MAX_BREAKER_SEQUENCES,
    MAX_CLOSING,
    MAX_MATCH,
    MAX_RAISED,
    MAX_SEQUENCE,
    MAX_SPARED,
    REAL,
    USES,
    WORD,
)
from .base.primitives import tokens_of

PARTS = tl.constexpr(3)  # programs for one request: its counts, its bias, and all the rest
_BLOCK = tl.constexpr(1024)
_IN_PROMPT = COUNT_MASK + 1


class AdmitArguments(NamedTuple):
    """The message, and the `SlotTensors` with floats as their bits."""

    message: Ints
    steps: Longs
    tickets: Longs
    seed: Ints
    temperature: Ints
    top_p: Ints
    min_p: Ints
    top_k: Ints
    sample_index: Ints
    logprobs: Ints
    named: Ints
    named_width: Int  # -1 without logprobs
    vocab: Int  # 0 without a state
    has_counts: Int
    has_bias: Int


@triton.jit
def admit_kernel(given: AdmitArguments, state: State, SPEC: tl.constexpr) -> None:
    part = tl.program_id(0) % PARTS
    record = given.message + tl.load(given.message + tl.program_id(0) // PARTS)
    slot, groups = tl.load(record + WORD.SLOT).to(tl.int64), tl.cdiv(given.vocab, GROUP)
    if part == 0:
        _write_settings(record, slot, given)
        if groups > 0:
            _write_rows(record, slot, groups, state)
    if (part == 1) & (given.has_counts != 0):
        _write_counts(record, slot, groups, state)
    if (part == 2) & (given.has_bias != 0):
        _write_bias(record, slot, groups, state)


@triton.jit
def _run(record: tl.tensor, word: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its first word, and its length."""
    start = tl.load(record + (word - 1))
    return record + start, tl.load(record + word) - start


@triton.jit
def _words(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.int32))


@triton.jit
def _copy(record: tl.tensor, word: tl.constexpr, target: tl.tensor) -> None:
    source, length = _run(record, word)
    for start in range(0, length, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        values = tl.load(source + place, place < length, 0)
        tl.store(target + place, values.to(target.dtype.element_ty), place < length)


@triton.jit
def _fill(target: tl.tensor, length: tl.tensor, value: tl.tensor) -> None:
    for start in range(0, length, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        tl.store(target + place, value, place < length)
    tl.debug_barrier()


@triton.jit
def _write_bits(
    record: tl.tensor, word: tl.constexpr, bitmask: tl.tensor, SET: tl.constexpr
) -> None:
    ids, length = _run(record, word)
    for start in range(0, length, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        token = tl.load(ids + place, place < length, 0)
        bit = (tl.zeros_like(token) + 1) << (token & 31)
        if SET:
            tl.atomic_or(bitmask + (token >> 5), bit, place < length, sem="relaxed")
        else:
            tl.atomic_and(bitmask + (token >> 5), ~bit, place < length, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _clear(values: tl.tensor, flags: tl.tensor, groups: tl.tensor) -> None:
    """Zero the flagged groups, the only ones that hold anything, and then the flags."""
    for start in range(0, groups, 256):
        group = start + tl.arange(0, 256)
        used = tl.load(flags + group, group < groups, 0) != 0
        tl.store(values + tokens_of(group), 0, used[:, None])
    tl.debug_barrier()
    _fill(flags, groups, 0)


@triton.jit
def _write_settings(record: tl.tensor, slot: tl.tensor, given: AdmitArguments) -> None:
    tl.store(given.steps + slot, tl.load(record + WORD.STEP).to(tl.int64))
    tl.store(given.tickets + slot, tl.load(record + WORD.TICKET).to(tl.int64))
    tl.store(given.seed + 2 * slot, tl.load(record + WORD.SEED_LOW))
    tl.store(given.seed + 2 * slot + 1, tl.load(record + WORD.SEED_HIGH))
    tl.store(given.temperature + slot, tl.load(record + WORD.TEMPERATURE))
    tl.store(given.top_p + slot, tl.load(record + WORD.TOP_P))
    tl.store(given.min_p + slot, tl.load(record + WORD.MIN_P))
    tl.store(given.top_k + slot, tl.load(record + WORD.TOP_K))
    tl.store(given.sample_index + slot, tl.load(record + WORD.SAMPLE_INDEX))
    if given.named_width >= 0:
        tl.store(given.logprobs + slot, tl.load(record + WORD.LOGPROBS))
        _fill(given.named + slot * given.named_width, given.named_width, -1)
        _copy(record, WORD.NAMED, given.named + slot * given.named_width)


@triton.jit
def _write_rows(record: tl.tensor, slot: tl.tensor, groups: tl.tensor, state: State) -> None:
    integers = state.integers + slot * INTEGER.COUNT
    _copy(record, WORD.REALS, _words(state.reals) + slot * REAL.COUNT)
    _copy(record, WORD.INTEGERS, integers)
    _copy(record, WORD.RAISED, state.raised + slot * MAX_RAISED)
    _copy(record, WORD.SEQUENCES, state.sequences + slot * state.max_sequences * MAX_SEQUENCE)
    _copy(record, WORD.MARKERS, state.markers + slot * 2 * MAX_SEQUENCE)
    _copy(record, WORD.CLOSING, state.closing + slot * MAX_CLOSING)
    longer = state.breaker_sequences + slot * MAX_BREAKER_SEQUENCES * MAX_SEQUENCE
    _copy(record, WORD.BREAKER_SEQUENCES, longer)
    _copy(record, WORD.SPARED, state.spared + slot * MAX_SPARED)
    _copy(record, WORD.DRY_PENALTIES, _words(state.dry_penalties) + slot * (MAX_MATCH + 1))
    _copy(record, WORD.HISTORY, state.history + slot * (state.max_history + 1))
    _copy(record, WORD.SPILLS, state.spills + slot * 2 * state.max_spills)
    tl.debug_barrier()
    _, spilled = _run(record, WORD.SPILLS)
    tl.store(integers + INTEGER.SPILLS, spilled // 2)
    tl.store(integers + INTEGER.PROMPT_LENGTH, tl.load(record + WORD.PROMPT_LENGTH))

    sent, _ = _run(record, WORD.INTEGERS)
    uses, words = tl.load(sent + INTEGER.USES), 2 * groups
    if (uses & USES.BANNED) != 0:
        allowed = tl.load(record + WORD.ALLOWED) > tl.load(record + (WORD.ALLOWED - 1))
        _fill(state.banned + slot * words, words, tl.where(allowed, -1, 0))
        _write_bits(record, WORD.ALLOWED, state.banned + slot * words, False)
        _write_bits(record, WORD.BANNED, state.banned + slot * words, True)
    if tl.load(sent + INTEGER.MIN_TOKENS) != 0:
        _fill(state.stops + slot * words, words, 0)
        _write_bits(record, WORD.STOPS, state.stops + slot * words, True)
    if (uses & USES.DRY) != 0:
        _fill(state.breakers + slot * words, words, 0)
        _write_bits(record, WORD.BREAKERS, state.breakers + slot * words, True)


@triton.jit
def _write_counts(record: tl.tensor, slot: tl.tensor, groups: tl.tensor, state: State) -> None:
    counts, counted = state.counts + slot * groups * GROUP, state.counted + slot * groups
    _clear(counts, counted, groups)
    history, length = _run(record, WORD.HISTORY)
    first, prompt_length = tl.load(record + WORD.COUNTED_FROM), tl.load(record + WORD.PROMPT_LENGTH)
    # Atomics work on whole words, of two counts each. One that overflows into its neighbour
    # borrows as much back when its spill is taken out.
    pairs = _words(counts)
    for start in range(tl.maximum(first, prompt_length), length, _BLOCK):
        position = start + tl.arange(0, _BLOCK)
        token = tl.load(history + position, position < length, -1)
        one = (tl.zeros_like(token) + 1) << ((token & 1) * 16)
        tl.atomic_add(pairs + (token >> 1), one, token >= 0, sem="relaxed")
        tl.store(counted + (token >> 6), 1, token >= 0)
    spills, spilled = _run(record, WORD.SPILLS)
    for start in range(0, spilled, 2 * _BLOCK):
        place = start + 2 * tl.arange(0, _BLOCK)
        token = tl.load(spills + place, place < spilled, -1)
        amount = tl.load(spills + place + 1, place < spilled, 0) << ((token & 1) * 16)
        tl.atomic_add(pairs + (token >> 1), -amount, token >= 0, sem="relaxed")
    tl.debug_barrier()
    stop = tl.minimum(prompt_length, length)
    for start in range(first, stop, _BLOCK):
        position = start + tl.arange(0, _BLOCK)
        token = tl.load(history + position, position < stop, -1)
        bit = (tl.zeros_like(token) + _IN_PROMPT) << ((token & 1) * 16)
        tl.atomic_or(pairs + (token >> 1), bit, token >= 0, sem="relaxed")
        tl.store(counted + (token >> 6), 1, token >= 0)
    last = state.last_in_prompt + slot * (state.max_history + 1) + first
    _copy(record, WORD.LAST_IN_PROMPT, last)


@triton.jit
def _write_bias(record: tl.tensor, slot: tl.tensor, groups: tl.tensor, state: State) -> None:
    bias, biased = state.bias + slot * groups * GROUP, state.biased + slot * groups
    _clear(bias, biased, groups)
    ids, length = _run(record, WORD.BIAS_IDS)
    for start in range(0, length, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        token = tl.load(ids + place, place < length, -1)
        tl.store(_words(bias) + token, tl.load(ids + length + place, token >= 0, 0), token >= 0)
        tl.store(biased + (token >> 6), 1, token >= 0)
