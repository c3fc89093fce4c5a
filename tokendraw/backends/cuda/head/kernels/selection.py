"""Which tokens a row needs exactly. Each of its programs comes to the same rule."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...kernels.base.compact import compact_groups
from ...kernels.base.constants import GROUP, INF, LARGEST, LOG2E, NO_GROUP, THREADS
from ...kernels.base.primitives import f32, highest, i32, log2
from ...kernels.rows.noise import Keys, least_noise, token_noise
from ...kernels.rows.row import Row, logits_of
from ...kernels.rows.settings import Settings
from ...kernels.summaries.thresholds import search_threshold, small_top_k_threshold
from .arguments import Round
from .common import lane_of, without_lane

MARGIN = tl.constexpr(2.0**-12)  # on a level or a score: far more than the sampler's rounding
_ORDINARY = tl.constexpr(2.0**50)  # logits and temperatures within it give levels that are finite
_SLIGHT = tl.constexpr(18.0)  # top-p first leaves the levels under minus this in its tail
_LIKELY = tl.constexpr(3.0)  # and expects to keep the levels over minus this
_CHUNK = tl.constexpr(512)


class Draw(NamedTuple):
    """A row's settings, as the screen uses them."""

    keys: Keys
    factor: tl.tensor  # from a difference of logits to a level
    filter_factor: tl.tensor  # the same at the temperature that the filters see
    top_p: tl.tensor
    least_drop: tl.tensor  # min-p keeps all that is less far under the peak than this,
    most_drop: tl.tensor  # and nothing that is further than this


@triton.jit
def make_draw(settings: Settings, keys: Keys, SPEC: tl.constexpr) -> Draw:
    factor = LOG2E / settings.temperature
    filter_factor = f32(LOG2E) if SPEC.temperature_late else factor
    drop = -tl.log2(settings.min_p)
    least, most = (drop - MARGIN) / filter_factor, (drop + MARGIN) / filter_factor
    return Draw(keys, factor, filter_factor, settings.top_p, least, most)


class Rule(NamedTuple):
    """Rescore an upper bound that reaches `threshold`; or `floor`, if its score reaches `bar`."""

    top: tl.tensor  # the peak is at least this, and levels are from it
    threshold: tl.tensor
    floor: tl.tensor
    bar: tl.tensor
    by_mass: tl.tensor  # the threshold is a guess, which `nucleus` has to prove


@triton.jit
def make_rule(
    lows: tl.tensor,
    highs: tl.tensor,
    settings: Settings,
    draw: Draw,
    this: Round,
    SPEC: tl.constexpr,
) -> Rule:
    temperature = settings.temperature
    greedy = (temperature == 0) | (settings.top_k == 1) | (settings.top_p == 0)
    counted, by_mass = settings.top_k < SPEC.vocab, settings.top_p < 1
    by_fold = tl.reshape(lows, (lows.shape[0] // THREADS, THREADS))
    best = tl.max(by_fold, 0)
    top = tl.maximum(highest(without_lane(best)), -LARGEST)
    ordinary = (tl.abs(top) < _ORDINARY) & (temperature < _ORDINARY) & (temperature > 1 / _ORDINARY)
    floor = tl.where(ordinary, tl.maximum(top - draw.most_drop, -LARGEST), -LARGEST)
    if not SPEC.min_p_first:  # top-p takes its share of tokens that min-p will drop
        floor = tl.where(by_mass, -LARGEST, floor)
    racing = ordinary & ~greedy & ~counted & ~by_mass
    by_mass &= ordinary & ~greedy & ~counted
    if SPEC.min_p_first:  # top-p sees no more than min-p keeps
        by_mass &= settings.min_p == 0
    threshold, bar = tl.where(greedy | racing, top, floor), f32(INF)
    if counted & ~greedy | by_mass:
        least = tl.where(by_mass, top - _SLIGHT / draw.filter_factor, floor)
        rank = tl.where(by_mass, this.rank, settings.top_k)
        if (rank <= THREADS // 2) & (this.fine == 0):
            threshold = small_top_k_threshold(without_lane(best), top, rank, least)
        else:
            threshold = search_threshold(without_lane(lows), top, rank, least, tl.int64)
        threshold -= tl.where(by_mass, this.drop, 0)
    if racing | by_mass:
        entry = tl.reshape(tl.arange(0, lows.shape[0]), by_fold.shape)
        entry = tl.max(tl.where(by_fold == best[None, :], entry, 0), 0)
        group = entry - SPEC.singles
        token = tl.where(group < 0, entry, group * GROUP + lane_of(best))
        noise, low = token_noise(draw.keys, token >> 6, token & (GROUP - 1)), without_lane(best)
        likely = top - _LIKELY / draw.filter_factor - tl.abs(top) * 2.0**-20  # always under `top`
        kept = tl.where(by_mass, likely, -INF)
        if settings.min_p > 0:
            kept = tl.maximum(kept, highest(highs) - draw.least_drop)
        scores = (low - top) * draw.factor - log2(noise)
        bar = highest(tl.where(low > kept, scores, -INF))
    floor = tl.where(racing | by_mass, floor, INF)
    return Rule(top, threshold, floor, bar - 2 * MARGIN, by_mass)


@triton.jit
def _is_wanted(x: tl.tensor, noise: tl.tensor, rule: Rule, draw: Draw) -> tl.tensor:
    scores = (x - rule.top) * draw.factor - log2(noise)
    return ~(x < rule.threshold) | (x >= rule.floor) & (scores >= rule.bar)


@triton.jit
def select(
    upper: Row,
    highs: tl.tensor,
    rule: Rule,
    draw: Draw,
    part: tl.tensor,
    parts: tl.tensor,
    opened: tl.tensor,
    queue: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Queue the wanted tokens in this part's lanes, and count them until the queue overflows.

    A token that has lost a race becomes -inf, or the sampler would open its group too.
    """
    if rule.floor < INF:
        wanted = _is_wanted(highs, least_noise(draw.keys, tl.arange(0, SPEC.groups)), rule, draw)
    else:
        wanted = highs >= rule.threshold
    lanes, queued, start = GROUP // parts, i32(0), i32(0)
    places = compact_groups(opened, wanted) * lanes
    # The ids under this are in a race: all of them, or none if the row has another rule.
    raced = tl.where((rule.floor < INF) & ~rule.by_mass, SPEC.vocab, 0)
    while (start < places) & (queued <= SPEC.most_queued):
        place = start + tl.arange(0, _CHUNK)
        group = tl.load(opened + (place * parts >> 6), place < places, NO_GROUP).to(tl.int32)
        lane = part * lanes + (place & (lanes - 1))
        token = group * GROUP + lane
        x = logits_of(upper, token, SPEC)
        taken = _is_wanted(x, token_noise(draw.keys, group, lane), rule, draw).to(tl.int32)
        tl.store(upper.logits + token, -INF, (taken == 0) & (token < raced))
        ends = queued + tl.cumsum(taken, 0)
        tl.store(queue + ends - 1, token, (taken != 0) & (ends <= SPEC.most_queued))
        queued += tl.sum(taken, 0)
        start += _CHUNK
    tl.debug_barrier()
    return queued
