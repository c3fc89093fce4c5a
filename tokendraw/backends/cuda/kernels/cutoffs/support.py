"""A row's exact support: every filter in the config's order, each narrowing one window.

The stages run in a loop, so that the code to weigh a window and to search one is there once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.constants import (
    ABSENT,
    INF,
    LARGEST,
    MAX_SPARED,
    NO_ID,
    PURPOSE,
    ROUTE,
    SMALLEST_NORMAL,
    STAGE,
    USES,
)
from ..base.order import Cut, Window, earlier, from_top, is_ahead, is_inside
from ..base.primitives import f32, false, i32, noinline, total
from ..base.softmax import Scale, least_logit, level, make_scale, weight
from ..rows.noise import coin
from ..rows.row import Row, load_maxima, load_summaries, logits_of, note
from ..summaries.reduce import TYPICAL, WEIGH, Typical, weigh_window
from ..summaries.scan import Job
from ..summaries.thresholds import min_p_threshold
from .acceptance import top_p_share
from .search import find_band, select
from .sigma import sigma_in_window

_UNKNOWN, _MASS, _MASS_AND_MOMENT = (tl.constexpr(known) for known in range(3))


class Support(NamedTuple):
    window: Window
    first: Cut  # its first token
    mass: tl.tensor  # the sum of exp((x - first) / T) at the draw's T, if it was asked for
    moment: tl.tensor


@triton.jit
def only(token: Cut) -> Support:
    return Support(Window(token, Cut(token.logit, token.token + 1)), token, f32(1), f32(0))


@triton.jit
def summed(maxima: tl.tensor, masses: tl.tensor, scale: Scale) -> tl.tensor:
    """The softmax's denominator, from each group's own: the merge step of an online softmax."""
    return total(masses * weight(maxima, scale))


@triton.jit
def summed_moment(
    maxima: tl.tensor, masses: tl.tensor, moments: tl.tensor, scale: Scale
) -> tl.tensor:
    """The sum of weight * level. Entropy is log2(mass) - moment / mass, in bits."""
    levels = tl.maximum(level(maxima, scale), -1000.0)  # weighs 0, where -inf would give NaN
    return total((moments + levels * masses) * tl.exp2(levels))


@noinline
def find_support(
    row: Row, job: Job, first: Cut, threshold: tl.tensor, weigh: tl.tensor, SPEC: tl.constexpr
) -> Support:
    """`first` is the row's first token, and `threshold` is what top-n-sigma left."""
    tl.debug_barrier()
    note(row, ROUTE.SUPPORT, SPEC)
    settings, filters = job.settings, job.filters
    scale = make_scale(first.logit, filters.temperature)
    window = from_top(Cut(threshold, i32(NO_ID)))
    mass, moment, known = f32(0), f32(0), i32(_UNKNOWN)
    if job.plan.weighed & (threshold == -LARGEST) & (filters.temperature >= SMALLEST_NORMAL):
        maxima = load_maxima(row, SPEC)
        masses = load_summaries(job.scratch.masses, row, job.plan.weighed, 0.0, SPEC)
        mass, known = summed(maxima, masses, scale), i32(_MASS)
        if SPEC.filters and job.plan.moments:
            moments = load_summaries(job.buffers.moments, row, job.plan.moments, 0.0, SPEC)
            moment, known = summed_moment(maxima, masses, moments, scale), i32(_MASS_AND_MOMENT)

    for place in range(SPEC.stage_count):
        stage = ((tl.full((), SPEC.stages, tl.int64) >> 4 * place) & 15).to(tl.int32)
        applies = _applies(stage, job, row.vocab, weigh, SPEC)
        if SPEC.temperature_between:
            applies &= scale.temperature > 0  # or else only the first token is left
        if applies:
            if SPEC.custom_order:  # under a dropped peak, the weights could all round to 0
                current = tl.where(
                    stage == STAGE.TEMPERATURE, settings.temperature, scale.temperature
                )
                if (first.logit != scale.peak) | (current != scale.temperature):
                    scale, known = make_scale(first.logit, current), i32(_UNKNOWN)
            needed = _required(stage, SPEC)
            if stage == STAGE.TOTAL:
                if (first.logit != scale.peak) | (settings.temperature != scale.temperature):
                    known = i32(_UNKNOWN)
                scale = make_scale(first.logit, settings.temperature)
            if known < needed:
                _, mass, moment = weigh_window(row, scale, window, SPEC)
                known = i32(_MASS_AND_MOMENT)
            if SPEC.custom_order and stage > STAGE.TOTAL:
                if SPEC.sigma_late and (stage == STAGE.TOP_N_SIGMA) & (first.logit < INF):
                    least = sigma_in_window(row, window, first.logit, filters.top_n_sigma, SPEC)
                    window = Window(window.start, earlier(window.stop, Cut(least, i32(NO_ID))))
                    known = i32(_UNKNOWN)
            elif stage != STAGE.TOTAL:
                window, first, mass, known = _filter(
                    stage, row, job, scale, window, first, mass, moment, known, SPEC
                )
    support = Support(window, first, mass, moment)
    if settings.temperature == 0:
        support = only(first)
    tl.debug_barrier()
    return support


@triton.jit
def _applies(
    stage: tl.tensor, job: Job, vocab: tl.tensor, weigh: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    settings, filters = job.settings, job.filters
    applies = (stage == STAGE.MIN_P) & (settings.min_p > 0)
    applies |= (stage == STAGE.TOP_K) & (settings.top_k < vocab)
    applies |= (stage == STAGE.TOP_P) & (settings.top_p < 1)
    applies |= (stage == STAGE.TOTAL) & weigh & (settings.temperature > 0)
    if SPEC.temperature_between:
        applies |= stage == STAGE.TEMPERATURE
    if SPEC.sigma_late:
        applies |= (stage == STAGE.TOP_N_SIGMA) & (filters.top_n_sigma > 0)
    if SPEC.filters:
        applies |= ((stage == STAGE.TYPICAL_P) | (stage == STAGE.FIRST)) & (filters.typical_p < 1)
        applies |= (stage == STAGE.EPSILON_CUTOFF) & (filters.epsilon > 0)
        applies |= (stage == STAGE.ETA_CUTOFF) & (filters.eta > 0)
        if (stage == STAGE.XTC) & (filters.xtc_probability > 0):
            applies = coin(settings, PURPOSE.XTC_COIN) < filters.xtc_probability
    return applies & (filters.temperature > 0)


@triton.jit
def _required(stage: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """What a stage has to know of the window that it is given."""
    nothing = (stage == STAGE.MIN_P) | (stage == STAGE.TOP_K) | (stage == STAGE.FIRST)
    if SPEC.custom_order:
        nothing |= stage > STAGE.TOTAL
    moment = (stage == STAGE.TYPICAL_P) | (stage == STAGE.ETA_CUTOFF)
    if SPEC.entropy:
        moment |= stage == STAGE.TOTAL
    return tl.where(nothing, _UNKNOWN, tl.where(moment, _MASS_AND_MOMENT, _MASS))


@triton.jit
def _filter(
    stage: tl.tensor,
    row: Row,
    job: Job,
    scale: Scale,
    window: Window,
    first: Cut,
    mass: tl.tensor,
    moment: tl.tensor,
    known: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[Window, Cut, tl.tensor, tl.tensor]:
    """The window after one stage, its first token, its mass, and how much of that is known."""
    settings, filters = job.settings, job.filters
    start, stop = window.start, window.stop
    center = moment / mass
    searches = (
        (stage == STAGE.TOP_K)
        | (stage == STAGE.TOP_P)
        | (stage == STAGE.TYPICAL_P)
        | (stage == STAGE.FIRST)
    )
    searched = window
    if stage == STAGE.MIN_P:
        if SPEC.temperature_between:
            least = least_logit(first.logit, scale.temperature, tl.log2(settings.min_p))
            stop = earlier(stop, Cut(least, i32(NO_ID)))
        else:
            stop = earlier(stop, Cut(min_p_threshold(job, first.logit, stop.logit), i32(NO_ID)))
        known = i32(_UNKNOWN)
    elif SPEC.filters and not searches:
        least_level = _least_level(stage, job, tl.log2(mass), center)
        reached = least_level <= level(first.logit, scale)
        cut = Cut(first.logit, first.token + 1)
        if reached:
            threshold = tl.minimum(
                least_logit(scale.peak, scale.temperature, least_level), first.logit
            )
            cut = earlier(stop, Cut(tl.where(scale.peak == INF, INF, threshold), i32(NO_ID)))
        if stage == STAGE.XTC:
            searches, searched = reached, Window(start, cut)
        else:
            stop, known = cut, i32(_UNKNOWN)

    if searches:
        typical = Typical((stage == STAGE.TYPICAL_P) & SPEC.filters, center, window)
        most_tokens = tl.where(
            stage == STAGE.TOP_K, settings.top_k, tl.where(stage == STAGE.FIRST, 1, NO_ID)
        )
        share = tl.where(
            stage == STAGE.TOP_P, settings.top_p, tl.where(typical.active, filters.typical_p, 1.0)
        )
        limit = tl.where(share < 1, top_p_share(share) * mass, INF)
        if typical.active:
            searched = from_top(Cut(f32(-LARGEST), i32(NO_ID)))
        work: tl.constexpr = WEIGH | TYPICAL * SPEC.filters
        band = find_band(row, scale, searched, typical, most_tokens, limit, f32(-INF), work, SPEC)
        chosen = select(row, band, scale, typical, most_tokens, limit)
        if (stage == STAGE.TOP_K) | (stage == STAGE.TOP_P):
            stop, mass, known = (
                Cut(chosen.last.logit, chosen.last.token + 1),
                chosen.mass,
                i32(_MASS),
            )
        elif SPEC.filters:
            known = i32(_UNKNOWN)
            if typical.active:
                start, stop = _around(row, scale, window, center, chosen.last, SPEC)
            elif not _spares(stage, row, job, Window(start, chosen.last), SPEC):
                # XTC's last token, or the first that typical-p left
                start, first = chosen.last, chosen.last
    return Window(start, stop), first, mass, known


@triton.jit
def _spares(stage: tl.tensor, row: Row, job: Job, dropped: Window, SPEC: tl.constexpr) -> tl.tensor:
    """Whether this is XTC, and a token that it spares is among those that it would drop."""
    found = false()
    if SPEC.xtc_spared and (stage == STAGE.XTC) & ((job.settings.uses & USES.SPARED) != 0):
        token = tl.load(job.filters.spared + tl.arange(0, MAX_SPARED))
        token = tl.where(token < 0, ABSENT, token)
        found = tl.max(is_inside(logits_of(row, token, SPEC), token, dropped).to(tl.int32), 0) != 0
    return found


@triton.jit
def _least_level(stage: tl.tensor, job: Job, log_mass: tl.tensor, center: tl.tensor) -> tl.tensor:
    """The least level that epsilon or eta keeps, or that XTC counts as likely."""
    filters = job.filters
    probability = tl.where(
        stage == STAGE.XTC,
        filters.xtc_threshold,
        tl.where(stage == STAGE.ETA_CUTOFF, filters.eta, filters.epsilon),
    )
    logprob = tl.log2(probability)
    if stage == STAGE.ETA_CUTOFF:
        logprob = tl.minimum(logprob, 0.5 * logprob - (log_mass - center))
    return logprob + log_mass


@triton.jit
def _around(
    row: Row, scale: Scale, window: Window, center: tl.tensor, farthest: Cut, SPEC: tl.constexpr
) -> tuple[Cut, Cut]:
    """The part of the window that is no farther from the center than typical-p's last token."""
    edge = logits_of(row, farthest.token, SPEC)
    start, stop = window.start, window.stop
    if scale.peak < INF:
        low = least_logit(scale.peak, scale.temperature, center + farthest.logit)
        high = -least_logit(-scale.peak, scale.temperature, farthest.logit - center)
        above = level(edge, scale) > center
        top = Cut(tl.where(above, edge, tl.maximum(high, edge)), i32(0))
        if is_ahead(start.logit, start.token, top):
            start = top
        stop = earlier(stop, Cut(tl.where(above, tl.minimum(low, edge), edge), i32(NO_ID)))
    return start, stop
