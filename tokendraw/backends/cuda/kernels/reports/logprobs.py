"""A row's logprobs in the config's mode: `(x - peak) / T - log(mass)`, which is a log-softmax."""

import triton
import triton.language as tl

from ..base.arguments import NAMED, OptionalInputs, Reports
from ..base.constants import ABSENT, CANDIDATES, INF, LARGEST, LN2, NO_ID, SMALLEST_NORMAL
from ..base.order import Cut, Window, earlier, from_top, is_inside
from ..base.primitives import f32, highest, i32, noinline, unpack
from ..base.softmax import Scale, least_possible, level, make_scale
from ..cutoffs.search import find_band
from ..cutoffs.support import Support, summed, summed_moment
from ..rows.row import Row, load_maxima, load_summaries, logits_of, row_view
from ..rows.settings import reported_temperature
from ..summaries.argmax import first_in_order
from ..summaries.reduce import NARROW, by_logit, load_candidates, weigh_window
from ..summaries.scan import Job

_BLOCK = tl.constexpr(256)


@triton.jit
def blank_logprobs(index: tl.tensor, reports: Reports, SPEC: tl.constexpr) -> None:
    for start in range(0, tl.maximum(reports.top_width, reports.named_width), _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        tl.store(reports.top_ids + index * reports.top_width + place, -1, place < reports.top_width)
        tl.store(reports.top + index * reports.top_width + place, -INF, place < reports.top_width)
        tl.store(
            reports.named + index * reports.named_width + place, -INF, place < reports.named_width
        )
    tl.store(reports.chosen + index, float("nan"))
    tl.store(reports.rank + index, 0)
    if SPEC.entropy:
        tl.store(reports.entropy + index, float("nan"))
    tl.debug_barrier()


@noinline
def report_logprobs(
    index: tl.tensor,
    row: Row,
    job: Job,
    support: Support,
    token: tl.tensor,
    optional: OptionalInputs,
    reports: Reports,
    SPEC: tl.constexpr,
) -> None:
    """The logsumexp comes from the scan's masses, or from `support` where filters apply."""
    tl.debug_barrier()
    VIEW: tl.constexpr = SPEC.reported
    temperature = reported_temperature(job.settings, SPEC)
    if SPEC.raw and SPEC.edited:
        row = row_view(row, job.buffers.raw_maxima, row.edits)
    maxima = load_maxima(row, SPEC)
    peak = highest(maxima)
    if peak > -INF:
        window = from_top(Cut(least_possible(peak), i32(NO_ID)))
        scale = make_scale(peak, temperature)
        mass, moment = f32(1), f32(0)
        if not SPEC.raw and (temperature == 0) | ~job.plan.reported:
            window, mass, moment = support.window, support.mass, support.moment
            scale = make_scale(support.first.logit, temperature)
            if SPEC.temperature_late and not SPEC.processed:  # filters may have dropped the first
                window, scale = _first_alone(row, maxima, peak, SPEC), make_scale(peak, temperature)
        elif (peak < INF) & (temperature >= SMALLEST_NORMAL):
            masses = load_summaries(job.buffers.report_masses, row, job.plan.reported, 0.0, SPEC)
            mass, moment = _scanned_mass(row, job, maxima, masses, scale, SPEC)
        else:
            _, mass, moment = weigh_window(row, scale, window, VIEW)
        chosen = Cut(logits_of(row, token, VIEW), token)
        log_mass = _report_chosen(index, chosen, window, scale, mass, moment, reports, SPEC)
        _report_order(index, row, job, window, scale, log_mass, chosen, reports, VIEW)
        _report_named(index, row, job, window, scale, log_mass, optional, reports, VIEW)
    tl.debug_barrier()


@triton.jit
def report_from_list(
    index: tl.tensor,
    row: Row,
    job: Job,
    maxima: tl.tensor,
    masses: tl.tensor,
    peak: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    token: tl.tensor,
    optional: OptionalInputs,
    reports: Reports,
    SPEC: tl.constexpr,
) -> None:
    """Raw logprobs under a finite peak, given enough of the likeliest logits and ids, in order."""
    VIEW: tl.constexpr = SPEC.reported
    chosen = Cut(logits_of(row, token, VIEW), token)
    window, scale = from_top(Cut(f32(-LARGEST), i32(NO_ID))), make_scale(peak, f32(1))
    mass, moment = _scanned_mass(row, job, maxima, masses, scale, SPEC)
    log_mass = _report_chosen(index, chosen, window, scale, mass, moment, reports, SPEC)
    rank = _report_top(
        index, x, ids, i32(0), x > -INF, job.plan.logprobs, scale, log_mass, chosen, reports, SPEC
    )
    _report_rank(index, row, window, scale, chosen, rank, reports, VIEW)
    _report_named(index, row, job, window, scale, log_mass, optional, reports, VIEW)


@triton.jit
def _scanned_mass(
    row: Row, job: Job, maxima: tl.tensor, masses: tl.tensor, scale: Scale, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    moment = f32(0)
    if SPEC.entropy:
        moments = load_summaries(job.buffers.report_moments, row, job.plan.reported, 0.0, SPEC)
        moment = summed_moment(maxima, masses, moments, scale)
    return summed(maxima, masses, scale), moment


@triton.jit
def _report_chosen(
    index: tl.tensor,
    chosen: Cut,
    window: Window,
    scale: Scale,
    mass: tl.tensor,
    moment: tl.tensor,
    reports: Reports,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The entropy too. Returns the mass's logarithm."""
    log_mass = tl.log2(mass)
    if SPEC.entropy:
        tl.store(reports.entropy + index, (log_mass - moment / mass) * LN2)
    logprob = _logprobs(chosen.logit, chosen.token, window, scale, log_mass, SPEC)
    tl.store(reports.chosen + index, logprob)
    return log_mass


@triton.jit
def _first_alone(row: Row, maxima: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr) -> Window:
    return from_top(Cut(peak, first_in_order(row, maxima, peak, SPEC) + 1))


@triton.jit
def _logprobs(
    x: tl.tensor,
    token: tl.tensor,
    window: Window,
    scale: Scale,
    log_mass: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    return tl.where(is_inside(x, token, window), _kept_logprobs(x, scale, log_mass, SPEC), -INF)


@triton.jit
def _kept_logprobs(
    x: tl.tensor, scale: Scale, log_mass: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Or scaled logits, if the mode asks for those. +inf is read as 0."""
    if SPEC.logits:
        reported = tl.div_rn(tl.where(x == INF, 0.0, x), scale.temperature)
    else:
        reported = (level(x, scale) - log_mass) * LN2
    return reported


@triton.jit
def _report_order(
    index: tl.tensor,
    row: Row,
    job: Job,
    window: Window,
    scale: Scale,
    log_mass: tl.tensor,
    chosen: Cut,
    reports: Reports,
    SPEC: tl.constexpr,
) -> None:
    """The likeliest tokens, a band at a time from the last; and the drawn token's rank."""
    rank, unlisted, stop = i32(0), job.plan.logprobs, window.stop
    while unlisted > 0:
        left = Window(window.start, stop)
        band = find_band(
            row, scale, left, by_logit(left), unlisted, f32(INF), chosen.logit, NARROW, SPEC
        )
        x, tag = unpack(load_candidates(row, band.tokens))
        first, found = band.tokens_ahead, tl.arange(0, CANDIDATES) < band.tokens
        rank = tl.maximum(
            rank,
            _report_top(
                index, x, tag >> 1, first, found, unlisted, scale, log_mass, chosen, reports, SPEC
            ),
        )
        unlisted, stop = band.tokens_ahead, band.start
    _report_rank(index, row, window, scale, chosen, rank, reports, SPEC)


@triton.jit
def _report_top(
    index: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    found: tl.tensor,
    wanted: tl.tensor,
    scale: Scale,
    log_mass: tl.tensor,
    chosen: Cut,
    reports: Reports,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """For a run of the order from place `first`. Returns the drawn rank, or 0 for unknown."""
    place = first + tl.arange(0, CANDIDATES)
    entry, listed = index * reports.top_width + place, found & (place < wanted)
    tl.store(reports.top_ids + entry, ids, listed)
    tl.store(reports.top + entry, _kept_logprobs(x, scale, log_mass, SPEC), listed)
    if SPEC.as_vllm:  # its ties are all here only if the list passes from them to a lower logit
        lower = tl.min(tl.where(found & (x < chosen.logit), place, NO_ID), 0)
        rank = tl.where((lower < NO_ID) & (lower > first), lower, 0)
    else:
        rank = tl.max(tl.where(found & (ids == chosen.token), place + 1, 0), 0)
    return rank


@triton.jit
def _report_rank(
    index: tl.tensor,
    row: Row,
    window: Window,
    scale: Scale,
    chosen: Cut,
    rank: tl.tensor,
    reports: Reports,
    SPEC: tl.constexpr,
) -> None:
    if (rank == 0) & is_inside(chosen.logit, chosen.token, window):
        last = earlier(Cut(chosen.logit, i32(NO_ID)), window.stop) if SPEC.as_vllm else chosen
        ahead = weigh_window(row, scale, Window(window.start, last), SPEC)[0]
        rank = ahead if SPEC.as_vllm else ahead + 1
    tl.store(reports.rank + index, rank)


@triton.jit
def _report_named(
    index: tl.tensor,
    row: Row,
    job: Job,
    window: Window,
    scale: Scale,
    log_mass: tl.tensor,
    optional: OptionalInputs,
    reports: Reports,
    SPEC: tl.constexpr,
) -> None:
    width = tl.where((optional.given & NAMED) != 0, reports.named_width, 0)
    for start in range(0, width, _BLOCK):
        place = start + tl.arange(0, _BLOCK)
        token = tl.load(optional.named + job.settings.slot * width + place, place < width, -1)
        token = tl.where((token >= 0) & (token < row.vocab), token, ABSENT)
        logprobs = _logprobs(logits_of(row, token, SPEC), token, window, scale, log_mass, SPEC)
        tl.store(reports.named + index * width + place, logprobs, place < width)
