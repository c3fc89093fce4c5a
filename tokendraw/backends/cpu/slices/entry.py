"""The entry point of every operation. Threads claim rows, and each row has a `Draw` of its own."""

import math

import numpy as np

from ....interface.keys import LAST_FINITE, NOTHING
from ....interface.noise import Purpose
from ..kernels.mass import level, softmax_at
from ..kernels.noise import noise_keys, noise_of
from ..kernels.race import race
from ..kernels.records import NO_TOKEN, Call, Draw, as_call, as_draw
from ..simd.native import claim_next, inlined, invoke
from ..stages.lookup import kept_logit
from ..stages.watermark import marked_noise, marked_stream
from .lists import join, list_likeliest, narrow
from .logprobs import describe, report
from .reading import enter, scan_slice
from .records import Operation, Task, as_held, as_task, from_key, to_key
from .search import cut_ties, tally
from .totals import weigh

_DRAW = int(Purpose.DRAW)


def run_task(thread: int, call_address: int, task_address: int) -> None:
    call, task = as_call(call_address), as_task(task_address)
    operation = task.operation
    for _ in range(call.rows):
        index = claim_next(call.next_row)
        if index >= call.rows:
            break
        draw = as_draw(call.draws + index * call.thread_bytes)
        draw.index = index
        if operation == Operation.SCAN.value:
            scan_slice(call, draw, task)
        elif operation == Operation.LIKELIEST.value:
            list_likeliest(draw, task)
        elif operation == Operation.JOIN.value:
            join(call, draw, task)
        elif operation == Operation.NARROW.value:
            narrow(draw, task)
        elif operation == Operation.TALLY.value:
            tally(draw, task)
        elif operation == Operation.CUT_TIES.value:
            cut_ties(call.rows, draw, task)
        elif operation == Operation.WEIGH.value:
            weigh(draw, task)
        elif operation == Operation.KEYS_OF.value:
            _keys_of(draw, task)
        elif operation == Operation.DESCRIBE.value:
            describe(call, draw, task)
        elif operation == Operation.REPORT.value:
            report(call, draw, task)
        else:
            task.out[index] = _race(call, draw, task)


@inlined
def _keys_of(draw: Draw, task: Task) -> None:
    held, cutoff = as_held(draw.raw.logits), from_key(LAST_FINITE)
    for place in range(draw.index * task.width, (draw.index + 1) * task.width):
        token, task.out[place] = int(np.int64(task.ids[place])), NOTHING
        if not held.failure and held.start <= token < held.stop:
            task.out[place] = to_key(kept_logit(draw.unfiltered, cutoff, token), token)


@inlined
def _race(call: Call, draw: Draw, task: Task) -> int:
    first, last = task.window[2 * draw.index], task.window[2 * draw.index + 1]
    if first <= NOTHING or draw.temperature == 0:
        return first
    if not enter(draw, first, last):
        return NOTHING
    cutoff, token = from_key(last), NO_TOKEN
    draw.has_support, (draw.cutoff_logit, draw.cutoff_token) = True, cutoff
    if call.stages.watermark:
        token = invoke(call.stages.watermark, call, draw)
    if token == NO_TOKEN:
        keys = noise_keys(draw.seed, draw.step, draw.sample_index, _DRAW)
        token = race(draw.row, softmax_at(draw.peak, draw.temperature), keys, cutoff, draw.first)[0]
        noise = noise_of(keys, token)
    else:
        noise = marked_noise(marked_stream(draw, call.watermark.context_width), token)
    softmax = softmax_at(from_key(first).logit, draw.temperature)
    score = level(softmax, kept_logit(draw.row, cutoff, token)) - math.log(noise)
    return to_key(np.float32(score), token)
