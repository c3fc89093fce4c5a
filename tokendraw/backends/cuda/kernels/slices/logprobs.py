"""Logprobs over the whole vocabulary, from a few keys and sums of each slice."""

import triton
import triton.language as tl

from ..base.arguments import (
    LOGPROBS,
    NAMED,
    FeatureBuffers,
    Logits,
    OptionalInputs,
    Reports,
    Rows,
    Scratch,
    State,
)
from ..base.constants import ABSENT, INF, LN2, NO_ID
from ..base.order import Cut, Window, from_top, is_inside
from ..base.primitives import f32, i32, max_or_nan, pack, unpack
from ..base.softmax import least_possible, level, make_scale
from ..reports.logprobs import blank_logprobs
from ..rows.row import load_maxima, logits_of
from ..rows.settings import Settings
from ..summaries.reduce import HAS_START, MOMENT, NARROW, WEIGH, by_logit, reduce_window
from .arguments import ALL_TIES, HAS_NAN, NOTHING, Part, Task
from .lists import BLOCK, blank, list_window, merge_block
from .reading import load_window, open_slice

_NAMED_AT_A_TIME = tl.constexpr(32)


@triton.jit
def _wanted(
    index: tl.tensor, settings: Settings, optional: OptionalInputs, part: Part, task: Task
) -> tl.tensor:
    listed = (optional.given & LOGPROBS) != 0
    wanted = tl.load(optional.logprobs + settings.slot, listed, part.max_logprobs)
    return tl.where(settings.valid & (tl.load(task.status + index) == 0), wanted, -1)


@triton.jit
def describe_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    part: Part,
    task: Task,
    reports: Reports,
    SPEC: tl.constexpr,
) -> None:
    """The slice's first keys, those of the drawn and the named tokens, and its mass and moment."""
    index = tl.program_id(0).to(tl.int64)
    row, settings = open_slice(index, logits, rows, scratch, state, optional, buffers, part, SPEC)
    top, wanted = task.out + index * task.width, _wanted(index, settings, optional, part, task)
    blank(top, task.width)
    maxima = load_maxima(row, SPEC)
    peak = tl.where(wanted >= 0, max_or_nan(maxima, 0), -INF)
    tl.store(top, HAS_NAN, peak != peak)
    if peak > -INF:
        window = from_top(Cut(least_possible(peak), i32(NO_ID)))
        if task.windowed != 0:
            window = load_window(task, index)
        list_window(row, peak, window, top, tl.maximum(wanted, 1), SPEC)

        asked = top + tl.maximum(reports.top_width, 1)
        named = tl.where((optional.given & NAMED) != 0, reports.named_width, 0)
        for start in range(-1, named, _NAMED_AT_A_TIME):
            place = start + tl.arange(0, _NAMED_AT_A_TIME)
            token = tl.load(
                optional.named + settings.slot * named + place, (place >= 0) & (place < named), -1
            )
            token = tl.where(place < 0, tl.load(task.given + index).to(tl.int32), token)
            token = tl.where((token >= part.start) & (token < part.stop), token, ABSENT)
            x = logits_of(row, token, SPEC)
            tl.store(asked + 1 + place, pack(x, token), is_inside(x, token, window))

        # No rank knows the row's peak yet, so each weighs its slice against its own.
        tl.debug_barrier()
        own = unpack(tl.load(top))[0]
        temperature = tl.where(part.raw != 0, 1.0, settings.temperature)
        if (own > -INF) & (temperature > 0):
            WORK: tl.constexpr = WEIGH | MOMENT * SPEC.entropy | HAS_START * SPEC.filters
            found = reduce_window(
                row, maxima, make_scale(own, temperature), window, by_logit(window), WORK, SPEC
            )
            sums = (top + task.width - 1).to(tl.pointer_type(tl.float32))
            tl.store(sums, found.mass)
            tl.store(sums + 1, found.moment)


@triton.jit
def report_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    part: Part,
    task: Task,
    reports: Reports,
    SPEC: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, settings = open_slice(index, logits, rows, scratch, state, optional, buffers, part, SPEC)
    given, stride = task.given + index * task.width, tl.num_programs(0).to(tl.int64) * task.width
    blank_logprobs(index, reports, SPEC)
    first = tl.full((), NOTHING, tl.int64)
    for rank in range(task.ranks):
        first = tl.maximum(first, tl.load(given + rank * stride))
    peak, first_token = unpack(first)
    if peak > -INF:
        temperature = tl.where(part.raw != 0, 1.0, settings.temperature)
        scale = make_scale(peak, tl.where(temperature > 0, temperature, 1.0))
        last, mass, moment = first, f32(1), f32(0)
        if temperature > 0:
            last, mass = pack(least_possible(peak), i32(ALL_TIES)), f32(0)
            for rank in range(task.ranks):
                own = unpack(tl.load(given + rank * stride))[0]
                sums = (given + rank * stride + task.width - 1).to(tl.pointer_type(tl.float32))
                own_mass, own_moment = (
                    tl.load(sums, own > -INF, 0.0),
                    tl.load(sums + 1, own > -INF, 0.0),
                )
                shift = tl.maximum(level(own, scale), -1000.0)
                mass += tl.exp2(shift) * own_mass
                moment += tl.exp2(shift) * (own_moment + shift * own_mass)
        log_mass = tl.log2(mass)
        if SPEC.entropy:
            tl.store(reports.entropy + index, (log_mass - moment / mass) * LN2)

        wanted = _wanted(index, settings, optional, part, task)
        for start in range(0, task.ranks * wanted, BLOCK):
            keys, places = merge_block(given, stride, task.ranks, wanted, start)
            x, token = unpack(keys)
            entry, listed = index * reports.top_width + places, (keys >= last) & (places < wanted)
            tl.store(reports.top_ids + entry, token, listed)
            tl.store(reports.top + entry, (level(x, scale) - log_mass) * LN2, listed)

        asked, chosen = given + tl.maximum(reports.top_width, 1), tl.full((), NOTHING, tl.int64)
        for start in range(-1, reports.named_width, BLOCK):
            place = start + tl.arange(0, BLOCK)
            present, keys = place < reports.named_width, tl.full((BLOCK,), NOTHING, tl.int64)
            for rank in range(task.ranks):
                keys = tl.maximum(
                    keys, tl.load(asked + rank * stride + 1 + place, present, NOTHING)
                )
            logprobs = tl.where(
                keys >= last, (level(unpack(keys)[0], scale) - log_mass) * LN2, -INF
            )
            named = reports.named + index * reports.named_width + place
            tl.store(named, logprobs, present & (place >= 0))
            tl.store(reports.chosen + index + 1 + place, logprobs, place < 0)
            chosen = tl.maximum(chosen, tl.max(tl.where(place < 0, keys, NOTHING), 0))
        if chosen >= last:
            logit, drawn = unpack(chosen)
            through = Window(Cut(peak, first_token), Cut(logit, drawn + 1))
            WORK: tl.constexpr = NARROW | HAS_START * SPEC.filters
            found = reduce_window(
                row, load_maxima(row, SPEC), scale, through, by_logit(through), WORK, SPEC
            )
            tl.store(reports.rank + index, found.tokens)
