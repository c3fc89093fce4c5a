"""Lists of the likeliest keys: a slice's own, the merged one, and the filters that go by that."""

import triton
import triton.language as tl

from .....interface import orders
from ..base.arguments import (
    FORCED,
    LOGPROBS,
    FeatureBuffers,
    Logits,
    OptionalInputs,
    Rows,
    Scratch,
    State,
)
from ..base.constants import CANDIDATES, INF, MAX_LOGPROBS, NO_ID, PURPOSE, STATUS
from ..base.order import Cut, Window, from_top
from ..base.primitives import f32, i32, max_or_nan, pack, to_fixed, unpack
from ..base.softmax import least_logit, least_possible, make_scale, weight
from ..cutoffs.search import find_band
from ..rows.noise import coin
from ..rows.row import Row, load_summaries
from ..rows.settings import load_settings
from ..summaries.argmax import first_in_order
from ..summaries.reduce import NARROW, by_logit, load_candidates
from .arguments import ALL_TIES, HAS_NAN, IS_INVALID, MIN_P, NOTHING, TOP_K, Part, Task
from .reading import filter_scale, open_slice
from .search import mass_limit

BLOCK = tl.constexpr(256)
_STAGE_BITS = tl.constexpr(orders.STAGE_BITS)


@triton.jit
def likeliest_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    part: Part,
    task: Task,
    SPEC: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, settings = open_slice(index, logits, rows, scratch, state, optional, buffers, part, SPEC)
    maxima = load_summaries(row.maxima, row, settings.valid, -INF, SPEC)
    peak, out = max_or_nan(maxima, 0), task.out + index * (task.width + 1) + 1
    tl.store(out - 1, settings.seed.to(tl.int64))
    blank(out, task.width)

    wanted = tl.load(optional.logprobs + settings.slot, (optional.given & LOGPROBS) != 0, 0)
    forced = tl.load(optional.forced + index, (optional.given & FORCED) != 0, -1)
    valid = settings.valid & (wanted >= -1) & (wanted <= part.max_logprobs)
    if not (valid & (forced >= -1) & (forced < rows.vocab)):
        tl.store(out, IS_INVALID, ~settings.padding)
    elif peak != peak:
        tl.store(out, HAS_NAN)
    elif peak > -INF:
        if task.width == 1:
            tl.store(out, pack(peak, first_in_order(row, maxima, peak, SPEC)))
        else:
            window = from_top(Cut(least_possible(peak), i32(NO_ID)))
            list_window(row, peak, window, out, task.width, SPEC)


@triton.jit
def list_window(
    row: Row,
    peak: tl.tensor,
    window: Window,
    out: tl.tensor,
    unlisted: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Store the first keys of the window, a band at a time from the last."""
    scale, stop = make_scale(peak, f32(1)), window.stop
    while unlisted > 0:
        left = Window(window.start, stop)
        band = find_band(
            row, scale, left, by_logit(left), unlisted, f32(INF), f32(-INF), NARROW, SPEC
        )
        x, tag = unpack(load_candidates(row, band.tokens))
        place = band.tokens_ahead + tl.arange(0, CANDIDATES)
        listed = place < tl.minimum(unlisted, band.tokens_ahead + band.tokens)
        tl.store(out + place, pack(x, tag >> 1), listed)
        unlisted, stop = band.tokens_ahead, band.start


@triton.jit
def blank(keys: tl.tensor, width: tl.tensor) -> None:
    for start in range(0, width, BLOCK):
        place = start + tl.arange(0, BLOCK)
        tl.store(keys + place, NOTHING, place < width)
    tl.debug_barrier()


@triton.jit
def merge_block(
    lists: tl.tensor, stride: tl.tensor, ranks: tl.tensor, width: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Some keys of the ranks' lists, and how many are ahead of each, by bisecting every list."""
    entry = start + tl.arange(0, BLOCK)
    keys = tl.load(lists + entry // width * stride + entry % width, entry < ranks * width, NOTHING)
    places = tl.zeros((BLOCK,), tl.int32)
    for rank in range(ranks):
        ahead, unknown = tl.zeros((BLOCK,), tl.int32), width
        while unknown > 0:
            step = (unknown + 1) >> 1
            ahead += tl.where(tl.load(lists + rank * stride + ahead + step - 1) > keys, step, 0)
            unknown -= step
        places += ahead
    return keys, places


@triton.jit
def join_kernel(rows: Rows, part: Part, task: Task, SPEC: tl.constexpr) -> None:
    index, width = tl.program_id(0).to(tl.int64), task.width
    lists, listed = task.given + index * (width + 1) + 1, task.out + index * width
    stride, slot = tl.num_programs(0).to(tl.int64) * (width + 1), tl.load(rows.slots + index)
    tl.store(part.seeds + slot, tl.load(lists - 1), (slot >= 0) & (slot < rows.slot_count))
    blank(listed, width)
    settings = load_settings(index, rows, None, SPEC)  # `rows.seed` is `part.seeds` from here on
    tl.store(task.reals + index, coin(settings, PURPOSE.XTC_COIN))
    for start in range(0, task.ranks * width, BLOCK):
        keys, places = merge_block(lists, stride, task.ranks, width, start)
        tl.store(listed + places, keys, (keys > NOTHING) & (places < width))
    tl.debug_barrier()

    first = tl.load(listed)
    status = tl.where(
        first == HAS_NAN, STATUS.NAN, tl.where(first == NOTHING, STATUS.EMPTY, STATUS.OK)
    )
    status = tl.where(first == IS_INVALID, STATUS.INVALID, status)
    tl.store(task.status + index, tl.where(settings.padding, STATUS.OK, status))
    first = tl.where(status == STATUS.OK, first, NOTHING)
    last = pack(least_possible(unpack(first)[0]), i32(ALL_TIES))
    if (part.with_temperature != 0) & (settings.temperature == 0):
        last = tl.maximum(last, first)
    tl.store(task.window + 2 * index, first)
    tl.store(task.window + 2 * index + 1, last)


@triton.jit
def narrow_kernel(rows: Rows, part: Part, task: Task, SPEC: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    settings, listed = load_settings(index, rows, None, SPEC), task.given + index * task.width
    first, last = tl.load(task.window + 2 * index), tl.load(task.window + 2 * index + 1)
    scale = filter_scale(unpack(first)[0], settings, part)
    stages = tl.where(settings.valid, task.stages, 0)
    while stages != 0:
        stage, stages = stages & (2**_STAGE_BITS - 1), stages >> _STAGE_BITS
        if stage == MIN_P:
            if (settings.min_p > 0) & (first > NOTHING):
                threshold = least_logit(scale.peak, scale.temperature, tl.log2(settings.min_p))
                last = tl.maximum(last, pack(threshold, i32(ALL_TIES)))
        elif stage == TOP_K:
            truncated = (settings.top_k < rows.vocab) | (settings.top_p < 1)
            if settings.top_k <= task.width:
                last = tl.maximum(last, tl.load(listed + settings.top_k - 1))
            elif truncated & (settings.temperature > 0):
                first = tl.full((), NOTHING, tl.int64)
                tl.store(task.status + index, STATUS.INVALID)
        elif (settings.top_p < 1) & (first > NOTHING):
            place = tl.arange(0, MAX_LOGPROBS)
            keys = tl.load(listed + place, place < task.width, NOTHING)
            inside = (keys <= first) & (keys >= last)
            mass = to_fixed(tl.where(inside, weight(unpack(keys)[0], scale), 0.0))
            limit = mass_limit(tl.sum(mass, 0), settings.top_p)
            kept = inside & (tl.cumsum(mass, 0) - mass < limit)
            last = tl.maximum(last, tl.min(tl.where(kept, keys, first), 0))
    tl.debug_barrier()  # every thread has read the window
    tl.store(task.window + 2 * index, first)
    tl.store(task.window + 2 * index + 1, last)
