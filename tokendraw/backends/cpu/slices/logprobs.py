"""Logprobs over the whole vocabulary, from a few keys and sums of each slice."""

import math

import numpy as np

from ....interface.features import LOGPROBS_SOURCES
from ....interface.keys import HAS_NAN, LAST_FINITE, NOTHING
from ..kernels.mass import level, softmax_at
from ..kernels.records import Call, Draw
from ..simd.native import address_of, advance, compiled, inlined, pointer
from ..stages.logprobs import blank_logprobs, kept_count
from ..stages.lookup import kept_logit
from ..stages.moments import moments
from .lists import last_key, list_keys, merge_lists
from .reading import enter
from .records import Task, as_held, from_key, to_key

_RAW = LOGPROBS_SOURCES.index("raw")


@compiled
def _wanted(call: Call, draw: Draw) -> int:
    out = call.logprobs
    if call.status[draw.index] or call.slots[draw.index] < 0:
        return -1
    return out.wanted[draw.slot] if address_of(out.wanted) else out.top_width


@inlined
def describe(call: Call, draw: Draw, task: Task) -> None:
    """The slice's first keys, those of the drawn and the named tokens, its mass and its moment."""
    out, held, wanted = call.logprobs, as_held(draw.raw.logits), _wanted(call, draw)
    top = advance(task.out, draw.index * task.width)
    asked = advance(top, max(out.top_width, 1))
    sums = pointer(address_of(advance(top, task.width - 2)), np.float64)
    for place in range(task.width - 2):
        top[place] = NOTHING
    sums[0] = sums[1] = 0
    first, last = HAS_NAN, LAST_FINITE
    if address_of(task.window):
        first, last = task.window[2 * draw.index], task.window[2 * draw.index + 1]
    if wanted < 0:
        return
    if not enter(draw, first, last):
        top[0] = held.failure or NOTHING
        return
    cutoff = from_key(last)
    list_keys(draw, cutoff, top, max(wanted, 1))
    named = out.named_width if address_of(out.named_ids) else 0
    for place in range(1 + named):
        token = call.tokens[draw.index]
        if place:
            token = out.named_ids[draw.slot * named + place - 1]
        if held.start <= token < held.stop:
            asked[place] = to_key(kept_logit(draw.row, cutoff, token), token)
    # No rank knows the row's peak yet, so each weighs its slice against its own.
    temperature = 1.0 if out.mode == _RAW else draw.temperature
    if temperature:
        log_mass, entropy = moments(draw.row, softmax_at(draw.peak, temperature), cutoff)
        sums[0], sums[1] = math.exp(log_mass), math.exp(log_mass) * (log_mass - entropy)


@inlined
def report(call: Call, draw: Draw, task: Task) -> None:
    out, index, width = call.logprobs, draw.index, max(call.logprobs.top_width, 1)
    given, stride = advance(task.given, index * task.width), call.rows * task.width
    top = advance(task.out, index * width)
    blank_logprobs(out, index)
    merge_lists(given, stride, task.ranks, width, top)
    first = top[0]
    if not NOTHING < first < HAS_NAN:
        return
    temperature = 1.0 if out.mode == _RAW else draw.temperature
    softmax = softmax_at(from_key(first).logit, temperature or 1.0)
    last, mass, moment = first, 1.0, 0.0
    if temperature:
        last, mass = last_key(softmax, -np.inf), 0.0
        for rank in range(task.ranks):
            sums = pointer(address_of(advance(given, rank * stride + task.width - 2)), np.float64)
            shift = max(level(softmax, from_key(given[rank * stride]).logit), -1000.0)
            mass += math.exp(shift) * sums[0]
            moment += math.exp(shift) * (sums[1] + shift * sums[0])
    if address_of(out.entropy):
        out.entropy[index] = math.log(mass) - moment / mass
    for place in range(_wanted(call, draw)):
        if top[place] >= last:
            logit, token = from_key(top[place])
            out.top_ids[index * width + place] = token
            out.top[index * width + place] = level(softmax, logit) - math.log(mass)
    for place in range(1 + out.named_width):
        key = NOTHING
        for rank in range(task.ranks):
            key = max(key, given[rank * stride + width + place])
        logprob = level(softmax, from_key(key).logit) - math.log(mass) if key >= last else -np.inf
        if place:
            out.named[index * out.named_width + place - 1] = logprob
        else:
            out.chosen[index] = logprob
            if key >= last and enter(draw, first, key):
                out.rank[index] = kept_count(draw.row, from_key(key))
