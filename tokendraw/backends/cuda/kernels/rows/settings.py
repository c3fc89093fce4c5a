"""Loads and checks one row's settings, and decides what its draw will take."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import (
    FORCED,
    LOGPROBS,
    MIN_P,
    SAMPLE_INDEX,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    OptionalInputs,
    Reports,
    Rows,
    State,
)
from ..base.constants import INTEGER, LARGEST, MAX_COUNTER, MAX_SPARED, REAL, ROUTE, USES
from ..base.primitives import f32, i32

LARGEST_SHORTLISTED_K = tl.constexpr(100)  # on a model's logits, its candidates fit the list


class Settings(NamedTuple):
    slot: tl.tensor  # in range
    temperature: tl.tensor
    top_k: tl.tensor  # from 1 to the vocabulary size, which means off
    top_p: tl.tensor
    min_p: tl.tensor
    seed: tl.tensor
    sample_index: tl.tensor
    step: tl.tensor
    uses: tl.tensor  # 0 in a row that is not valid
    padding: tl.tensor
    valid: tl.tensor  # false for padding too


class Filters(NamedTuple):
    temperature: tl.tensor  # the one that the first filter sees
    top_n_sigma: tl.tensor
    typical_p: tl.tensor
    epsilon: tl.tensor
    eta: tl.tensor
    xtc_probability: tl.tensor
    xtc_threshold: tl.tensor
    spared: tl.tensor  # where the ids that XTC spares are, under SPEC.xtc_spared


class Plan(NamedTuple):
    """Which route a row takes, and what its scan has to store for that."""

    valid: tl.tensor
    greedy: tl.tensor  # the first token in order is the draw
    exact: tl.tensor  # the draw needs the exact support
    shortlisted: tl.tensor  # top-k is small enough to sort its candidates
    top_k_or_p: tl.tensor  # either is on, and is applied with no search for the exact support
    needs_support: tl.tensor  # the draw or a report needs the exact support
    weighed: tl.tensor  # the scan stores each group's softmax mass
    moments: tl.tensor  # and its sum of weight * level, for typical-p and eta
    logprobs: tl.tensor  # how many of the likeliest; -1 for no report
    reported: tl.tensor  # the scan stores masses for that report


@triton.jit
def load_settings(index: tl.tensor, rows: Rows, state: State, SPEC: tl.constexpr) -> Settings:
    given_slot, step = tl.load(rows.slots + index), tl.load(rows.steps + index)
    known = (given_slot >= 0) & (given_slot < rows.slot_count)
    slot = tl.where(known, given_slot, 0)
    low = tl.load(rows.seed + 2 * slot).to(tl.uint32, bitcast=True)
    high = tl.load(rows.seed + 2 * slot + 1).to(tl.uint32, bitcast=True)
    temperature = tl.load(rows.temperature + slot, (rows.given & TEMPERATURE) != 0, 1.0)
    top_k = tl.load(rows.top_k + slot, (rows.given & TOP_K) != 0, 0)
    top_p = tl.load(rows.top_p + slot, (rows.given & TOP_P) != 0, 1.0)
    min_p = tl.load(rows.min_p + slot, (rows.given & MIN_P) != 0, 0.0)
    sample_index = tl.load(rows.sample_index + slot, (rows.given & SAMPLE_INDEX) != 0, 0)

    valid = known & (step >= 0) & (step <= MAX_COUNTER) & (sample_index >= 0) & (top_k >= -1)
    valid &= (temperature >= 0) & (temperature <= LARGEST)
    valid &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    uses = i32(0)
    if SPEC.state:
        uses = tl.load(state.integers + slot * INTEGER.COUNT + INTEGER.USES)
        valid &= ((uses & USES.HISTORY) == 0) | (step <= state.max_history)
    return Settings(
        slot,
        temperature,
        tl.where(top_k > 0, tl.minimum(top_k, rows.vocab), rows.vocab),
        top_p,
        min_p,
        (high.to(tl.uint64) << 32) | low.to(tl.uint64),
        sample_index,
        step.to(tl.int32),
        tl.where(valid, uses, 0),
        given_slot == -1,
        valid,
    )


@triton.jit
def load_filters(settings: Settings, state: State, SPEC: tl.constexpr) -> Filters:
    temperature = f32(1.0) if SPEC.temperature_late else settings.temperature
    filters = Filters(temperature, f32(0), f32(1), f32(0), f32(0), f32(0), f32(1), i32(0))
    if SPEC.filters:
        reals = state.reals + settings.slot * REAL.COUNT
        filters = Filters(
            temperature,
            tl.load(reals + REAL.TOP_N_SIGMA),
            tl.load(reals + REAL.TYPICAL_P),
            tl.load(reals + REAL.EPSILON_CUTOFF),
            tl.load(reals + REAL.ETA_CUTOFF),
            tl.load(reals + REAL.XTC_PROBABILITY),
            tl.load(reals + REAL.XTC_THRESHOLD),
            state.spared + settings.slot * MAX_SPARED if SPEC.xtc_spared else i32(0),
        )
    return filters


@triton.jit
def reported_temperature(settings: Settings, SPEC: tl.constexpr) -> tl.tensor:
    temperature = f32(1) if SPEC.raw else settings.temperature
    return tl.where(temperature == 0, 1.0, temperature) if SPEC.as_vllm else temperature


@triton.jit
def make_plan(
    index: tl.tensor,
    settings: Settings,
    filters: Filters,
    has_draft: tl.tensor,
    vocab: tl.tensor,
    optional: OptionalInputs,
    reports: Reports,
    SPEC: tl.constexpr,
) -> Plan:
    """Reports never change how the token is found. `has_draft` is for the rejection rule."""
    valid, logprobs = settings.valid, i32(-1)
    if SPEC.logprobs:
        listed = (optional.given & LOGPROBS) != 0
        logprobs = tl.load(optional.logprobs + settings.slot, listed, reports.top_width)
        valid &= (logprobs >= -1) & (logprobs <= reports.top_width)
    if SPEC.bans:
        forced = tl.load(optional.forced + index, (optional.given & FORCED) != 0, -1)
        valid &= (forced >= -1) & (forced < vocab)

    moments = (filters.typical_p < 1) | (filters.eta > 0)
    reshaped = moments | (filters.epsilon > 0) | (filters.xtc_probability > 0)
    if SPEC.sigma_late:
        reshaped |= filters.top_n_sigma > 0
    exact = (reshaped & (filters.temperature > 0)) | has_draft
    if SPEC.temperature_between:  # the other routes filter at one temperature, which here is 1
        scaled = (settings.min_p > 0) & SPEC.scaled_min_p | (settings.top_p < 1) & SPEC.scaled_top_p
        exact |= scaled & (settings.temperature != 1) & (settings.temperature > 0)
    greedy = ((settings.temperature == 0) | (settings.top_k == 1) | (settings.top_p == 0)) & ~exact
    truncated = (settings.top_k < vocab) | (settings.top_p < 1)
    short = settings.top_k <= (0 if ROUTE.SHORTLIST & SPEC.closed else LARGEST_SHORTLISTED_K)
    if ROUTE.PIVOTS & SPEC.closed:
        exact |= truncated & ~greedy & ~short
    top_k_or_p = truncated & ~greedy & ~exact
    shortlisted = top_k_or_p & short
    needs_support, reported = exact, logprobs >= 0
    if SPEC.masks:
        needs_support = valid
    if SPEC.processed:
        filtered = truncated | reshaped | (settings.min_p > 0) | (filters.top_n_sigma > 0)
        if SPEC.as_vllm:
            filtered &= settings.temperature > 0
        needs_support |= reported & filtered
        reported &= ~filtered
    weighed = (top_k_or_p & ~shortlisted) | exact
    if SPEC.top_p_first:
        weighed |= top_k_or_p & (settings.top_p < 1)
    if SPEC.needs_support:
        weighed |= needs_support & ~greedy & (settings.top_p < 1) & (settings.top_k == vocab)
    return Plan(
        valid,
        greedy,
        exact,
        shortlisted,
        top_k_or_p,
        needs_support,
        weighed,
        moments,
        logprobs,
        reported,
    )
