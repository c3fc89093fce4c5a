"""The entry point: each thread claims rows in turn, and takes them through the stages."""

import numpy as np

from ....interface.batch import PADDING_SLOT
from ....interface.limits import FLOAT32_MAX, MAX_COUNTER
from ....interface.noise import WORD, Purpose
from ....interface.result import Status
from ..simd.native import address_of, claim_next, inlined, invoke
from .records import NO_TOKEN, Call, Draw, as_call, as_draw
from .resolve import resolve
from .row import nth_tie, peak_logit

_OK, _NAN, _EMPTY, _INVALID = map(int, (Status.OK, Status.NAN, Status.EMPTY, Status.INVALID))
_DRAW = int(Purpose.DRAW)


def sample_rows(thread: int, call_address: int) -> None:
    call = as_call(call_address)
    draw, stages = as_draw(call.draws + thread * call.thread_bytes), call.stages
    for _ in range(call.rows):
        index = draw.index = claim_next(call.next_row)
        if index >= call.rows:
            break
        status = _OK if call.slots[index] == PADDING_SLOT else _INVALID
        draw.drawn, draw.token = False, 0
        if read_settings(call, draw) and (not stages.admit or invoke(stages.admit, call, draw)):
            status = _draw_token(call, draw)
        call.tokens[index], call.status[index] = draw.token, status
        if stages.logprobs:
            invoke(stages.logprobs, call, draw)
        if stages.masks:
            invoke(stages.masks, call, draw)


@inlined
def read_settings(call: Call, draw: Draw) -> bool:
    """False for padding, and for a value out of range."""
    slot = draw.slot = call.slots[draw.index]
    draw.step = call.steps[draw.index]
    if not (0 <= slot < call.slot_count and 0 <= draw.step <= MAX_COUNTER):
        return False
    draw.seed = call.seeds[2 * slot] & WORD | np.int64(call.seeds[2 * slot + 1]) << 32
    draw.sample_index = call.sample_index[slot] if address_of(call.sample_index) else 0
    draw.temperature = call.temperature[slot] if address_of(call.temperature) else 1.0
    draw.top_k = call.top_k[slot] if address_of(call.top_k) else 0
    draw.top_p = call.top_p[slot] if address_of(call.top_p) else 1.0
    draw.min_p = call.min_p[slot] if address_of(call.min_p) else 0.0
    return (
        (draw.sample_index >= 0)
        & (draw.temperature >= 0)
        & (draw.temperature <= FLOAT32_MAX)
        & (draw.top_k >= -1)
        & (draw.top_p >= 0)
        & (draw.top_p <= 1)
        & (draw.min_p >= 0)
        & (draw.min_p <= 1)
    )


@inlined
def _draw_token(call: Call, draw: Draw) -> int:
    """Set the row's token, and return its status."""
    source, stages, raw = call.source, call.stages, draw.raw
    raw.read, raw.stride = source.read, source.stride
    raw.logits = source.logits + draw.index * source.row_bytes
    draw.raw_has_nan = invoke(source.scan, raw) != 0
    draw.unfiltered = raw
    if invoke(stages.edit, call, draw) if stages.edit else draw.raw_has_nan:
        return _NAN
    draw.row = draw.unfiltered
    draw.peak = peak_logit(draw.row)
    if draw.peak == -np.inf:
        return _EMPTY
    draw.first = nth_tie(draw.row, draw.peak, np.int64(1))
    draw.has_support, draw.purpose = False, _DRAW
    if draw.needs_support:
        invoke(stages.support, call, draw)
    token = NO_TOKEN
    if stages.watermark:
        token = invoke(stages.watermark, call, draw)
    elif call.proposals.scan:
        token = invoke(stages.rejection, call, draw)
    token = resolve(draw) if token == NO_TOKEN else token
    if not 0 <= token < raw.vocab_size:  # as when another thread writes to the logits meanwhile
        return _INVALID
    draw.drawn, draw.token = True, token
    return _OK
