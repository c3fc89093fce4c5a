"""Writing new requests into their slots: the message that lists them, and how torch ops do it.

This is private to the built-in backends, and its layout may change.

A message is int32: where each request's record starts, and then the records. A record is a head,
whose columns are `Word`, and then runs of words, in the order of their columns.
"""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .limits import GROUP
from .state import COUNT_MASK, Integer, RequestState, Uses
from .upload import uploaded


class Word(IntEnum):
    """The columns of a record's head. Floats stand as their bits."""

    # Each of these says where in the record a run ends, and so where the next one starts.
    HEAD = 0
    REALS = auto()
    INTEGERS = auto()  # all but PROMPT_LENGTH and SPILLS
    NAMED = auto()
    ALLOWED = auto()  # ids, as in the next two and in BREAKERS; none if all are allowed
    BANNED = auto()
    STOPS = auto()
    SEQUENCES = auto()
    MARKERS = auto()
    BREAKERS = auto()
    CLOSING = auto()
    BREAKER_SEQUENCES = auto()
    SPARED = auto()
    DRY_PENALTIES = auto()
    BIAS_IDS = auto()
    BIAS = auto()
    RAISED = auto()
    HISTORY = auto()
    LAST_IN_PROMPT = auto()  # from COUNTED_FROM on
    SPILLS = auto()  # their amounts are to be left out of `counts`
    # Plain values.
    TEMPERATURE = auto()
    TOP_P = auto()
    MIN_P = auto()
    TOP_K = auto()
    SAMPLE_INDEX = auto()
    LOGPROBS = auto()
    SLOT = auto()
    TICKET = auto()
    STEP = auto()
    SEED_LOW = auto()
    SEED_HIGH = auto()
    PROMPT_LENGTH = auto()
    COUNTED_FROM = auto()  # the first position that the penalties see; past the end without them


# Runs that go as they are into the state's tensor of the same name.
_COPIED = (
    *(Word.HISTORY, Word.RAISED, Word.SEQUENCES, Word.MARKERS),
    *(Word.CLOSING, Word.BREAKER_SEQUENCES, Word.SPARED),
)


class SlotTensors(NamedTuple):
    """What a table keeps by slot, beside its `RequestState`. See `Commit` and `Batch`."""

    steps: Tensor
    tickets: Tensor
    seed: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    top_k: Tensor
    sample_index: Tensor
    logprobs: Tensor | None = None
    logprob_token_ids: Tensor | None = None


class Admissions(NamedTuple):
    """Requests for different slots. Writing them a second time changes nothing.

    An operation may rely on this: a slot's `counts` and `bias` are 0 in every group that its
    `counted` and `biased` do not mark. It then clears them whatever the request uses.
    """

    message: np.ndarray  # on the host
    requests: int
    inbox: Tensor  # int32 scratch on the device, which the message may be too long for
    by_slot: SlotTensors
    state: RequestState | None


@torch.inference_mode()  # the table's tensors may have been made under it
def admit_with_torch(admissions: Admissions) -> None:
    """Works on any device, with no read back to the host."""
    for start in admissions.message[: admissions.requests]:
        record = admissions.message[start:]
        _write_settings(record, admissions.by_slot)
        if admissions.state is not None:
            _write_state(record, admissions.state)


def _run(record: np.ndarray, word: Word) -> np.ndarray:
    return record[record[word - 1] : record[word]]


def _write_settings(record: np.ndarray, by_slot: SlotTensors) -> None:
    """The slot goes in a tensor, as some devices would compile for each one otherwise."""
    named, listed = by_slot.logprob_token_ids, _run(record, Word.NAMED)
    unused = np.full(0 if named is None else named.shape[1] - len(listed), -1, np.int32)
    words = uploaded(np.concatenate([record[: len(Word)], listed, unused]), by_slot.seed.device)
    slot = words[Word.SLOT : Word.SLOT + 1].long()
    for target, first in (
        (by_slot.tickets, Word.TICKET),
        (by_slot.steps, Word.STEP),
        (by_slot.seed, Word.SEED_LOW),
        (by_slot.temperature, Word.TEMPERATURE),
        (by_slot.top_p, Word.TOP_P),
        (by_slot.min_p, Word.MIN_P),
        (by_slot.top_k, Word.TOP_K),
        (by_slot.sample_index, Word.SAMPLE_INDEX),
        (by_slot.logprobs, Word.LOGPROBS),
        (named, len(Word)),
    ):
        if target is not None and target.numel():
            row = words[first : first + target.stride(0)].view(1, *target.shape[1:])
            row = row.view(target.dtype) if target.is_floating_point() else row.to(target.dtype)
            target.index_copy_(0, slot, row)


def _write_state(record: np.ndarray, state: RequestState) -> None:
    slot, padded = int(record[Word.SLOT]), -(-state.config.vocab_size // GROUP) * GROUP

    def write(name: str, values: np.ndarray, start: int = 0) -> None:
        if len(values):
            row = getattr(state, name)[slot].view(-1)[start : start + len(values)]
            row.copy_(uploaded(values, row.device))

    def scatter(name: str, flags_name: str, ids: np.ndarray, values: np.ndarray) -> None:
        row, flags = getattr(state, name)[slot].zero_(), np.zeros(padded // GROUP, np.int8)
        if len(ids):  # with repeats up to a power of two, as some devices compile for each shape
            picks = np.arange(1 << (len(ids) - 1).bit_length()) % len(ids)
            index = uploaded(ids[picks].astype(np.int64), row.device)
            row.index_copy_(0, index, uploaded(values[picks], row.device))
        flags[ids // GROUP] = 1
        write(flags_name, flags)

    def bitmask(word: Word) -> np.ndarray:
        flags = np.zeros(padded, np.bool_)
        flags[_run(record, word)] = True
        return np.packbits(flags, bitorder="little").view("<i4")

    integers, spills = _run(record, Word.INTEGERS).copy(), _run(record, Word.SPILLS)
    integers[Integer.PROMPT_LENGTH] = record[Word.PROMPT_LENGTH]
    integers[Integer.SPILLS], uses = len(spills) // 2, int(integers[Integer.USES])
    write("integers", integers)
    write("spills", spills)
    write("last_in_prompt", _run(record, Word.LAST_IN_PROMPT).astype(np.int8), _start(record))
    for word in (Word.REALS, Word.DRY_PENALTIES):
        write(word.name.lower(), _run(record, word).view(np.float32))
    for word in _COPIED:
        write(word.name.lower(), _run(record, word))
    if state.counts is not None:
        scatter("counts", "counted", *_counts(record, padded))
    if state.bias is not None:
        biases = _run(record, Word.BIAS).view(np.float32)
        scatter("bias", "biased", _run(record, Word.BIAS_IDS), biases)
    if uses & Uses.BANNED:
        disallowed = ~bitmask(Word.ALLOWED) if len(_run(record, Word.ALLOWED)) else 0
        write("banned", bitmask(Word.BANNED) | disallowed)
    if integers[Integer.MIN_TOKENS]:
        write("stops", bitmask(Word.STOPS))
    if uses & Uses.DRY:
        write("breakers", bitmask(Word.BREAKERS))


def _start(record: np.ndarray) -> int:
    return int(record[Word.COUNTED_FROM])


def _counts(record: np.ndarray, padded: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens in the penalty window, with repeats, and their entries of `counts`."""
    seen, spills = _run(record, Word.HISTORY)[_start(record) :], _run(record, Word.SPILLS)
    prompt, output = np.split(seen, [max(record[Word.PROMPT_LENGTH] - _start(record), 0)])
    counts = np.bincount(output, minlength=padded if len(seen) else 0)
    counts[spills[::2]] -= spills[1::2]
    counts[prompt[prompt >= 0]] |= ~COUNT_MASK
    return seen[seen >= 0], counts[seen[seen >= 0]].astype(np.int16)
