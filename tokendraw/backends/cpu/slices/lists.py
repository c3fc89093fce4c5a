"""Lists of the likeliest keys: a slice's own, the merged one, and the filters that go by that."""

import math

import numpy as np

from ....interface.batch import PADDING_SLOT
from ....interface.keys import HAS_NAN, IS_INVALID, LAST_FINITE, NOTHING
from ....interface.limits import GROUP
from ....interface.noise import Purpose
from ....interface.orders import STAGE_BITS, Stage
from ....interface.result import Status
from ..kernels.cutoffs import level_cutoff, prefix_cutoff, top_k_bound, top_p_limit
from ..kernels.mass import Softmax, softmax_at, token_mass
from ..kernels.records import Call, Draw
from ..kernels.row import Cutoff, kept, live_groups, open_group
from ..simd.native import Pointer, advance, compiled, inlined
from ..simd.predicates import true_lanes
from ..stages.coin import coin
from .reading import enter
from .records import Task, as_held, from_key, to_key

_OK, _NAN, _EMPTY, _INVALID = map(int, (Status.OK, Status.NAN, Status.EMPTY, Status.INVALID))
_XTC_COIN = int(Purpose.XTC_COIN)
_MOST_BY_INSERTION = 128  # for a longer list, finding its last key first is cheaper


@compiled
def filter_softmax(draw: Draw, task: Task, first: int) -> Softmax:
    heated = task.heated and draw.temperature > 0
    return softmax_at(from_key(first).logit, draw.temperature if heated else 1.0)


@inlined
def list_likeliest(draw: Draw, task: Task) -> None:
    out = advance(task.out, draw.index * (task.width + 1))
    for place in range(task.width + 1):
        out[place] = NOTHING
    out[0], out[1] = draw.seed, as_held(draw.raw.logits).failure or NOTHING
    if enter(draw, np.int64(HAS_NAN), np.int64(LAST_FINITE)):
        cutoff = level_cutoff(softmax_at(draw.peak, 1.0), -np.inf)
        list_keys(draw, cutoff, advance(out, 1), task.width)


@compiled
def list_keys(draw: Draw, cutoff: Cutoff, keys: Pointer, room: int) -> None:
    """The first keys that `cutoff` keeps, of a row that has been entered."""
    row, size = draw.row, 0
    if room == 1:
        keys[0] = to_key(draw.peak, draw.first)
        return
    cutoff = top_k_bound(row, cutoff, draw.peak, room)
    if room > _MOST_BY_INSERTION:
        cutoff = prefix_cutoff(row, softmax_at(draw.peak, 1.0), cutoff, room, np.bool_(False))
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(live_groups(row, cutoff, block)):
            group = block + offset
            for lane in true_lanes(kept(cutoff, open_group(row, group), group)):
                _insert(keys, size, room, to_key(row.opened[lane], group * GROUP + lane))
                size += 1
            if size >= room:
                cutoff = from_key(keys[room - 1])


@compiled
def merge_lists(lists: Pointer, stride: int, ranks: int, width: int, out: Pointer) -> None:
    for rank in range(ranks):
        for place in range(width):
            _insert(out, rank * width + place, width, lists[rank * stride + place])


@compiled
def _insert(keys: Pointer, size: int, room: int, key: int) -> None:
    """Into a list in descending order, which drops its last key when it is full."""
    place = min(size, room)
    while place and keys[place - 1] < key:
        if place < room:
            keys[place] = keys[place - 1]
        place -= 1
    if place < room:
        keys[place] = key


@inlined
def join(call: Call, draw: Draw, task: Task) -> None:
    index, width = draw.index, task.width
    listed = advance(task.out, index * width)
    given = advance(task.given, index * (width + 1))
    draw.seed = given[0]
    task.reals[index] = coin(draw, _XTC_COIN)
    merge_lists(advance(given, 1), call.rows * (width + 1), task.ranks, width, listed)
    first, last, status = listed[0], LAST_FINITE, _OK
    if first >= HAS_NAN:
        first, status = NOTHING, _INVALID if first == IS_INVALID else _NAN
    elif first == NOTHING:
        status = _OK if call.slots[index] == PADDING_SLOT else _EMPTY
    elif task.heated and draw.temperature == 0:
        last = first
    else:
        last = last_key(softmax_at(from_key(first).logit, 1.0), -np.inf)
    task.window[2 * index], task.window[2 * index + 1], task.status[index] = first, last, status


@inlined
def narrow(draw: Draw, task: Task) -> None:
    if as_held(draw.raw.logits).failure in (NOTHING, IS_INVALID):
        return
    window, listed = (
        advance(task.window, 2 * draw.index),
        advance(task.given, draw.index * task.width),
    )
    vocab_size, stages = draw.raw.vocab_size, task.stages
    top_k = min(draw.top_k, vocab_size) if draw.top_k > 0 else vocab_size
    while stages:
        stage, stages = stages % 2**STAGE_BITS, stages >> STAGE_BITS
        cut = NOTHING
        if stage == Stage.TOP_K.value:
            if top_k <= task.width:
                cut = listed[top_k - 1]
            elif draw.temperature > 0 and (top_k < vocab_size or draw.top_p < 1):
                window[0], task.status[draw.index] = NOTHING, _INVALID
        elif window[0] > NOTHING:
            softmax = filter_softmax(draw, task, window[0])
            if stage == Stage.MIN_P.value and draw.min_p > 0:
                cut = last_key(softmax, math.log(draw.min_p))
            elif stage == Stage.TOP_P.value and draw.top_p < 1:
                cut = _last_of_top_p(listed, task.width, window, softmax, draw.top_p)
        window[1] = max(window[1], cut)


@inlined
def last_key(softmax: Softmax, least_level: float) -> int:
    cutoff = level_cutoff(softmax, least_level)
    return to_key(cutoff.logit, cutoff.token)


@inlined
def _last_of_top_p(
    listed: Pointer, width: int, window: Pointer, softmax: Softmax, top_p: float
) -> int:
    total = 0
    for place in range(width):
        if window[1] <= listed[place] <= window[0]:
            total += token_mass(softmax, from_key(listed[place]).logit)
    left, last = top_p_limit(total, top_p), window[0]
    for place in range(width):
        if left > 0 and window[1] <= listed[place] <= window[0]:
            left, last = left - token_mass(softmax, from_key(listed[place]).logit), listed[place]
    return last
