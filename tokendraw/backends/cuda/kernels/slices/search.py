"""The rounds of the radix search, and its last step among equal logits."""

import triton
import triton.language as tl

from .....interface import slices
from ..base.arguments import FeatureBuffers, Logits, OptionalInputs, Rows, Scratch, State
from ..base.compact import compact_groups, listed_groups
from ..base.constants import INF, LOG2E, NO_GROUP, NO_ID, TOP_P_MARGIN
from ..base.order import Cut, Window, earlier, in_window, reaches
from ..base.primitives import f32, i32, ordered, pack, to_fixed, tokens_of, unpack
from ..base.softmax import Scale, least_logit, level, weight
from ..rows.row import Row, fetch, load_maxima, values
from ..summaries.thresholds import top_k_threshold
from .arguments import ALL_TIES, IS_INVALID, NOTHING, TOP_K, TOP_P, TYPICAL_P, Part, Task
from .reading import filter_scale, load_window, open_slice

_BITS, _DIGITS = tl.constexpr(slices.DIGIT_BITS), tl.constexpr(slices.DIGITS)


@triton.jit
def mass_limit(total: tl.tensor, share: tl.tensor) -> tl.tensor:
    """A token stays while the mass ahead of it is under this."""
    return tl.maximum(
        tl.ceil(total.to(tl.float64) * share.to(tl.float64) * TOP_P_MARGIN).to(tl.int64), 1
    )


@triton.jit
def tally_kernel(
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
    window, progress = load_window(task, index), task.progress + 2 * index
    counted, share, center = task.stages == TOP_K, settings.top_p, f32(0)
    if SPEC.filters and task.stages == TYPICAL_P:
        center, share = tl.load(task.reals + 2 * index) * LOG2E, tl.load(task.reals + 2 * index + 1)
    used = tl.where(counted, settings.top_k < rows.vocab, share < 1) & (window.start.logit > -INF)
    low, left = tl.full((), -(2**31), tl.int64), used.to(tl.int64)
    span = tl.full((), 2**32, tl.int64) >> task.done * _BITS

    digit = _DIGITS - 1 - tl.arange(0, _DIGITS)
    masses = task.bins + index * _DIGITS
    counts = task.bins.to(tl.pointer_type(tl.int32)) + index * _DIGITS
    if used & (task.done > 0):
        amounts = tl.load(counts + digit).to(tl.int64) if counted else tl.load(masses + digit)
        low, left = tl.load(progress), tl.load(progress + 1)
        if task.done == 1:
            total = tl.sum(amounts, 0)
            limit = tl.where(counted, settings.top_k.to(tl.int64), mass_limit(total, share))
            left = tl.where(limit <= total, limit, 0)
        passed = (tl.cumsum(amounts, 0) < left) & (digit > 0)
        left -= tl.sum(tl.where(passed, amounts, 0), 0)
        low += tl.max(tl.where(passed, 0, digit), 0) * span
    tl.debug_barrier()
    tl.store(progress, low)
    tl.store(progress + 1, left)
    if counted:
        tl.store(counts + digit, 0)
    else:
        tl.store(masses + digit, 0)

    ends = (
        tl.where(task.stages == TYPICAL_P, NOTHING, 0).to(tl.int64),
        tl.full((), IS_INVALID, tl.int64),
    )
    if left > 0:
        maxima, scale = load_maxima(row, SPEC), filter_scale(window.start.logit, settings, part)
        light, threshold = f32(-INF), f32(-INF)
        if counted:
            threshold = top_k_threshold(maxima, scale.peak, settings.top_k, window.stop.logit)
        elif task.stages == TOP_P:
            # All tokens under this weigh (1 - p) / 2 peaks at most: top-p ends before them.
            threshold = least_logit(
                scale.peak, scale.temperature, tl.log2((1 - share) / (2 * rows.vocab))
            )
            light = tl.where(task.done == 0, threshold, -INF)
            threshold = tl.where(task.done == 0, -INF, threshold)
        window = Window(window.start, earlier(window.stop, Cut(threshold, i32(NO_ID))))
        high = (low + span - 1).to(tl.int32)
        ends = _histogram(
            index, row, maxima, scale, window, center, light, low.to(tl.int32), high, task, SPEC
        )
    tl.store(task.out + 2 * index, ends[0])
    tl.store(task.out + 2 * index + 1, ends[1])


@triton.jit
def _ranks(x: tl.tensor) -> tl.tensor:
    return ordered((x + 0.0).to(tl.int32, bitcast=True))


@triton.jit
def _histogram(
    index: tl.tensor,
    row: Row,
    maxima: tl.tensor,
    scale: Scale,
    window: Window,
    center: tl.tensor,
    light: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    task: Task,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Bin the tokens that rank from `low` to `high`, or after the last round return the edges."""
    SPAN: tl.constexpr = SPEC.span
    typical, best = task.stages == TYPICAL_P, maxima
    if SPEC.filters and typical:
        best = tl.minimum(level(maxima, scale) - center, 0.0)
    count = compact_groups(row.listed, reaches(maxima, window.stop) & (_ranks(best) >= low))
    masses = task.bins + index * _DIGITS
    counts = task.bins.to(tl.pointer_type(tl.int32)) + index * _DIGITS

    unbinned = tl.zeros((SPAN,), tl.int64)
    first, last = tl.full((SPAN,), NOTHING, tl.int64), tl.full((SPAN,), IS_INVALID, tl.int64)
    group = listed_groups(row.listed, 0, count, SPAN)
    fetched = fetch(row, group, SPEC)
    for done in range(0, count, SPAN):
        next_group = listed_groups(row.listed, done + SPAN, count, SPAN)
        following = fetch(row, next_group, SPEC)
        x = values(row, group, fetched, SPEC)
        ranks = _ranks(x)
        if SPEC.filters and typical:
            ranks = _ranks(-tl.abs(level(x, scale) - center))
        reaching = in_window(x, group, window, SPEC.filters) & (ranks >= low)
        matching = reaching & (ranks <= high)
        if task.done < task.rounds:
            digit = ((ranks - low) >> (32 - _BITS - task.done * _BITS)) & (_DIGITS - 1)
            if task.stages == TOP_K:
                tl.atomic_add(counts + digit, 1, matching, sem="relaxed")
            else:
                mass = to_fixed(tl.where(matching, weight(x, scale), 0.0))
                unbinned += tl.sum(tl.where(x < light, mass, 0), 1)
                tl.atomic_add(masses + digit, mass, (mass > 0) & (x >= light), sem="relaxed")
        else:
            unbinned += tl.sum(matching.to(tl.int32), 1)
            if SPEC.filters and typical:
                keys = pack(x, tokens_of(group))
                first = tl.maximum(first, tl.max(tl.where(reaching, keys, NOTHING), 1))
                last = tl.minimum(last, tl.min(tl.where(reaching, keys, IS_INVALID), 1))
        group, fetched = next_group, following
    total = tl.sum(unbinned, 0)
    tl.atomic_add(masses, total, light > -INF, sem="relaxed")
    return tl.where(typical, tl.max(first, 0), total), tl.min(last, 0)


@triton.jit
def cut_ties_kernel(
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
    low, left = tl.load(task.progress + 2 * index), tl.load(task.progress + 2 * index + 1)
    if left > 0:
        first, last = tl.load(task.window + 2 * index), tl.load(task.window + 2 * index + 1)
        unsearched = (tl.full((), 2**32, tl.int64) >> task.rounds * _BITS) - 1
        logit = unpack(tl.where(low < 0, low + unsearched, low) << 32)[0]
        if task.stages == TOP_P:
            scale = filter_scale(unpack(first)[0], settings, part)
            each = tl.maximum(to_fixed(weight(logit, scale)), 1)
            left = (left + each - 1) // each
        for rank in range(task.ranks):
            left -= tl.load(task.given + 2 * (rank * tl.num_programs(0) + index))
        token = tl.where(left > 0, i32(ALL_TIES), -1)
        if (left > 0) & (left < tl.load(task.out + 2 * index)):
            token = _nth_tie(row, logit, left.to(tl.int32), SPEC)
        tl.debug_barrier()  # every thread has read the window
        tl.store(task.window + 2 * index + 1, tl.maximum(last, pack(logit, token)))


@triton.jit
def _nth_tie(row: Row, logit: tl.tensor, nth: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    every = tl.arange(0, SPEC.groups)
    hopeful = tl.where(load_maxima(row, SPEC) >= logit, every, NO_GROUP)
    token, start = i32(ALL_TIES), tl.min(hopeful, 0)
    while (start < NO_GROUP) & (nth > 0):
        group = start + tl.arange(0, SPEC.span)
        tied = (values(row, group, fetch(row, group, SPEC), SPEC) == logit).to(tl.int32)
        found = tl.sum(tied, 1)
        through = (tl.cumsum(found, 0) - found)[:, None] + tl.cumsum(tied, 1)
        token = tl.min(tl.min(tl.where(through >= nth, tokens_of(group), ALL_TIES), 1), 0)
        nth -= tl.sum(found, 0)
        start = tl.min(tl.where(every >= start + SPEC.span, hopeful, NO_GROUP), 0)
    return token
