"""The rounds of the radix search, and its last step among equal logits."""

import math

import numpy as np

from ....interface.keys import ID_BITS, IS_INVALID, NOTHING
from ....interface.limits import GROUP
from ....interface.orders import Stage
from ....interface.slices import DIGIT_BITS, DIGITS
from ..kernels.cutoffs import level_cutoff, top_k_bound, top_p_limit
from ..kernels.mass import PEAK_MASS, Softmax, exponents, token_mass, weights
from ..kernels.records import Draw, Row
from ..kernels.row import Cutoff, kept, live_groups, nth_tie, open_group
from ..simd.lanes import Lanes, full, load, real_total, store, view, where
from ..simd.native import Pointer, address_of, advance, inlined, pointer
from ..simd.predicates import count, true_lanes
from .lists import filter_softmax
from .reading import enter
from .records import Task, from_key, to_key


@inlined
def tally(draw: Draw, task: Task) -> None:
    index, done, stage = draw.index, task.done, task.stages
    first, last = task.window[2 * index], task.window[2 * index + 1]
    progress, edges = advance(task.progress, 2 * index), advance(task.out, 2 * index)
    counted, typical = stage == Stage.TOP_K.value, stage == Stage.TYPICAL_P.value
    masses = advance(task.bins, index * DIGITS)
    counts = advance(pointer(address_of(task.bins), np.int32), index * DIGITS)
    share = np.float64(task.reals[2 * index + 1]) if typical else draw.top_p
    span = 1 << 32 - DIGIT_BITS * done
    if done == 0:
        used = 0 < draw.top_k < draw.raw.vocab_size if counted else share < 1
        progress[0], progress[1] = -(2**31), int(used and first > NOTHING)
    elif progress[1]:
        _advance(draw, progress, counts, masses, counted, done == 1, share, span)
    for digit in range(DIGITS // 2 if counted else DIGITS):
        (pointer(address_of(counts), np.int64) if counted else masses)[digit] = 0
    edges[0], edges[1] = NOTHING if typical else 0, IS_INVALID
    if not (progress[1] and enter(draw, first, last)):
        return

    row, cutoff, softmax = draw.row, from_key(last), filter_softmax(draw, task, first)
    if counted:
        cutoff = top_k_bound(row, cutoff, draw.peak, draw.top_k)
    elif not typical:
        # The tokens under this weigh too little for top-p to reach, so they need no bins.
        heavy = level_cutoff(softmax, math.log((1 - share) / (2 * row.vocab_size)))
        if heavy.logit > cutoff.logit:
            if done == 0:
                masses[0] = _mass_under(row, softmax, cutoff, heavy.logit)
            cutoff = heavy
    low, high = progress[0], progress[0] + span - 1
    center = np.float32(task.reals[2 * index] / math.log(2) if typical else 0)
    digits = pointer(address_of(advance(row.opened, GROUP)), np.int32)
    amounts = advance(row.opened, 2 * GROUP)
    for block in range(0, row.groups, GROUP):
        best = load(row.maxima, block)
        if typical:
            best = exponents(softmax, best) - center
            best = where(best < 0, best, 0)
        for offset in true_lanes(live_groups(row, cutoff, block) & (_ranks(best) >= low)):
            group = block + offset
            logits = ranking = open_group(row, group)
            if typical:
                gaps = exponents(softmax, logits) - center
                ranking = where(gaps < 0, gaps, gaps * -1)
            ranks = _ranks(ranking)
            reaching = kept(cutoff, logits, group) & (ranks >= low)
            matching = reaching & (ranks <= high)
            if done == task.rounds and typical:
                for lane in true_lanes(reaching):
                    key = to_key(row.opened[lane], group * GROUP + lane)
                    edges[0], edges[1] = max(edges[0], key), min(edges[1], key)
            elif done == task.rounds:
                edges[0] += count(matching)
            elif count(matching):
                store(digits, 0, ((ranks - low) >> 32 - DIGIT_BITS * (done + 1)) & (DIGITS - 1))
                if counted:
                    for lane in true_lanes(matching):
                        counts[digits[lane]] += 1
                else:
                    store(amounts, 0, weights(softmax, logits) * PEAK_MASS)
                    for lane in true_lanes(matching):
                        masses[digits[lane]] += np.int64(np.rint(amounts[lane]))


@inlined
def _mass_under(row: Row, softmax: Softmax, cutoff: Cutoff, logit: np.float32) -> int:
    mass = 0.0
    for block in range(0, row.groups, GROUP):  # float32 sums last for one block
        sums = full(0, np.float32)
        for offset in true_lanes(live_groups(row, cutoff, block)):
            logits = open_group(row, block + offset)
            light = kept(cutoff, logits, block + offset) & (logits < logit)
            sums = sums + where(light, weights(softmax, logits), 0)
        mass += real_total(sums)
    return int(mass * PEAK_MASS)


@inlined
def _ranks(values: Lanes) -> Lanes:
    bits = view(values + 0, np.int32)
    return bits ^ (bits >> 31 & ID_BITS)


@inlined
def _advance(
    draw: Draw,
    progress: Pointer,
    counts: Pointer,
    masses: Pointer,
    counted: bool,
    is_first: bool,
    share: float,
    span: int,
) -> None:
    if is_first:
        total = 0
        for digit in range(DIGITS):
            total += counts[digit] if counted else masses[digit]
        limit = draw.top_k if counted else top_p_limit(total, share)
        progress[1] = limit if limit <= total else 0
    for digit in range(DIGITS - 1, -1, -1):
        amount = counts[digit] if counted else masses[digit]
        if amount >= progress[1] or digit == 0:
            progress[0] += digit * span
            break
        progress[1] -= amount


@inlined
def cut_ties(rows: int, draw: Draw, task: Task) -> None:
    window, low = advance(task.window, 2 * draw.index), task.progress[2 * draw.index]
    left = task.progress[2 * draw.index + 1]
    if not (left and enter(draw, window[0], window[1])):
        return
    unsearched = (1 << 32 - DIGIT_BITS * task.rounds) - 1
    logit, each = from_key((low + unsearched if low < 0 else low) << 32).logit, 1
    if task.stages == Stage.TOP_P.value:
        each = max(1, token_mass(filter_softmax(draw, task, window[0]), logit))
    staying = (left + each - 1) // each
    for rank in range(task.ranks):
        staying -= task.given[2 * (rank * rows + draw.index)]
    token = nth_tie(draw.row, logit, staying) if staying > 0 else -1
    window[1] = max(window[1], to_key(logit, token))
