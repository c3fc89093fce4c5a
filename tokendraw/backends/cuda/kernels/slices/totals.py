"""For the extra filters: sums over the slice's part of a window, and the keys of given ids."""

import triton
import triton.language as tl

from .....interface.slices import Total
from ..base.arguments import FeatureBuffers, Logits, OptionalInputs, Rows, Scratch, State
from ..base.compact import compact_groups, listed_groups
from ..base.constants import ABSENT, INF, LARGEST, LN2, MAX_SPARED
from ..base.order import in_window, reaches
from ..base.primitives import group_sums, pack, to_fixed, tokens_of
from ..base.softmax import level, make_scale
from ..rows.row import fetch, load_maxima, logits_of, values
from .arguments import IS_INVALID, NOTHING, Part, Task
from .reading import load_window, open_slice

_TOTALS = tl.constexpr(len(Total))
_COUNT, _MASS, _MOMENT, _DEPTH, _SQUARED_DEPTH, _LAST = (tl.constexpr(int(c)) for c in Total)


@triton.jit
def weigh_kernel(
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
    row, _ = open_slice(index, logits, rows, scratch, state, optional, buffers, part, SPEC)
    SPAN: tl.constexpr = SPEC.span
    window, maxima = load_window(task, index), load_maxima(row, SPEC)
    scale = make_scale(window.start.logit, tl.load(task.reals + index))
    count = compact_groups(row.listed, reaches(maxima, window.stop))
    count = tl.where(scale.peak > -INF, count, 0)

    tokens, last = tl.zeros((SPAN,), tl.int32), tl.full((SPAN,), IS_INVALID, tl.int64)
    mass, moment = tl.zeros((SPAN,), tl.int64), tl.zeros((SPAN,), tl.int64)
    depth, squared = tl.zeros((SPAN,), tl.float64), tl.zeros((SPAN,), tl.float64)
    group = listed_groups(row.listed, 0, count, SPAN)
    fetched = fetch(row, group, SPEC)
    for done in range(0, count, SPAN):
        next_group = listed_groups(row.listed, done + SPAN, count, SPAN)
        following = fetch(row, next_group, SPEC)
        x = values(row, group, fetched, SPEC)
        inside = in_window(x, group, window, True)
        levels = tl.maximum(level(x, scale), -LARGEST)
        weights = tl.where(inside, tl.exp2(levels), 0.0)
        tokens += tl.sum(inside.to(tl.int32), 1)
        mass += to_fixed(group_sums(weights))
        moment += to_fixed(group_sums(weights * levels))
        if task.thorough != 0:
            gaps = tl.where(inside, scale.peak.to(tl.float64) - x.to(tl.float64), 0.0)
            depth += group_sums(gaps)
            squared += group_sums(gaps * gaps)
            keys = tl.where(inside, pack(x, tokens_of(group)), IS_INVALID)
            last = tl.minimum(last, tl.min(keys, 1))
        group, fetched = next_group, following

    out = task.out + index * _TOTALS
    _store(out + _COUNT, tl.sum(tokens, 0).to(tl.float64))
    _store(out + _MASS, tl.sum(mass, 0).to(tl.float64) * 2.0**-40)
    _store(out + _MOMENT, tl.sum(moment, 0).to(tl.float64) * 2.0**-40 * LN2)
    _store(out + _DEPTH, tl.sum(depth, 0))
    _store(out + _SQUARED_DEPTH, tl.sum(squared, 0))
    tl.store(out + _LAST, tl.min(last, 0))


@triton.jit
def _store(place: tl.tensor, total: tl.tensor) -> None:
    tl.store(place, total.to(tl.int64, bitcast=True))


@triton.jit
def keys_of_kernel(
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
    row, _ = open_slice(index, logits, rows, scratch, state, optional, buffers, part, SPEC)
    place = index * MAX_SPARED + tl.arange(0, MAX_SPARED)
    token = tl.load(task.given.to(tl.pointer_type(tl.int32)) + place)
    own = (token >= part.start) & (token < part.stop)
    token = tl.where(own, token, ABSENT)
    tl.store(task.out + place, tl.where(own, pack(logits_of(row, token, SPEC), token), NOTHING))
