"""One row as the stages see it: its settings, its logits and its group summaries."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....interface import limits
from .primitives import GROUP, INF, LARGEST, pinned, widen

_MAX_COUNTER = tl.constexpr(limits.MAX_COUNTER)


class Settings(NamedTuple):
    temperature: tl.tensor
    top_k: tl.tensor  # from 1 to the vocabulary size, which means off
    top_p: tl.tensor
    min_p: tl.tensor
    seed: tl.tensor
    sample_index: tl.tensor
    step: tl.tensor
    padding: tl.tensor
    valid: tl.tensor  # false for padding too
    greedy: tl.tensor
    filtered: tl.tensor  # a winner may be turned down, by top-k or top-p


class Row(NamedTuple):
    logits: tl.tensor
    stride: tl.tensor
    vocab: tl.tensor
    readable: tl.tensor  # the vocabulary, rounded up to whole vectors where those are loaded
    maxima: tl.tensor
    masses: tl.tensor  # each relative to its own group's maximum
    groups: tl.tensor


class Scale(NamedTuple):
    peak: tl.tensor
    unit: tl.tensor
    factor: tl.tensor


class Cut(NamedTuple):
    """Stands for the tokens ahead of it: a higher logit, or the same and a lower id."""

    logit: tl.tensor
    token: tl.tensor


@triton.jit
def load_settings(
    slot: tl.tensor,
    step: tl.tensor,
    by_slot: tl.tuple,
    given: tl.tensor,
    slots: tl.tensor,
    vocab: tl.tensor,
) -> Settings:
    """`by_slot` is the seeds and then the optional settings, each present if its bit is given."""
    known = (slot >= 0) & (slot < slots)
    low = tl.load(by_slot[0] + 2 * slot, known, 0).to(tl.uint32, bitcast=True)
    high = tl.load(by_slot[0] + 2 * slot + 1, known, 0).to(tl.uint32, bitcast=True)
    temperature = tl.load(by_slot[1] + slot, known & ((given & 1) != 0), 1.0)
    top_k = tl.load(by_slot[2] + slot, known & ((given & 2) != 0), 0)
    top_p = tl.load(by_slot[3] + slot, known & ((given & 4) != 0), 1.0)
    min_p = tl.load(by_slot[4] + slot, known & ((given & 8) != 0), 0.0)
    sample_index = tl.load(by_slot[5] + slot, known & ((given & 16) != 0), 0)

    valid = known & (step >= 0) & (step <= _MAX_COUNTER) & (sample_index >= 0) & (top_k >= -1)
    valid &= (temperature >= 0) & (temperature <= LARGEST)
    valid &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    top_k = tl.where(top_k > 0, tl.minimum(top_k, vocab), vocab)
    greedy = (temperature == 0) | (top_k == 1) | (top_p == 0)
    filtered = ((top_k < vocab) | (top_p < 1)) & (greedy == 0)
    seed = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
    return Settings(
        temperature,
        top_k,
        top_p,
        min_p,
        seed,
        sample_index,
        step,
        slot == -1,
        valid,
        greedy,
        filtered,
    )


@triton.jit
def fetch(row: Row, group: tl.tensor) -> tl.tensor:
    """Start loading these groups, [groups, 64], for `values`. NO_GROUP loads nothing."""
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(row.logits + token * row.stride, token < row.readable, -INF)


@triton.jit
def values(row: Row, group: tl.tensor, fetched: tl.tensor) -> tl.tensor:
    """Fetched logits in float32, with -inf past the vocabulary."""
    left = row.vocab - group * GROUP
    return tl.where(tl.arange(0, GROUP)[None, :] < left[:, None], widen(fetched), -INF)


@triton.jit
def values_ahead(row: Row, group: tl.tensor, fetched: tl.tensor, cut: Cut) -> tl.tensor:
    """As `values`, with -inf for the tokens that are not ahead of the cut."""
    x = values(row, group, fetched)
    earlier = tl.arange(0, GROUP)[None, :] < (cut.token - group * GROUP)[:, None]
    return tl.where((x > cut.logit) | ((x == cut.logit) & earlier), x, -INF)


@triton.jit
def level(x: tl.tensor, scale: Scale) -> tl.tensor:
    """(x - peak) / T in powers of two. The peak's own is 0, even when it is +inf."""
    offset = pinned(-tl.minimum(scale.peak, LARGEST) * scale.unit)
    return tl.minimum(tl.fma(x, scale.unit, offset) * scale.factor, 0.0)


@triton.jit
def weight(x: tl.tensor, scale: Scale) -> tl.tensor:
    """A token's mass, where the peak's is 1."""
    return tl.exp2(level(x, scale))


@triton.jit
def reaches(maxima: tl.tensor, cut: Cut) -> tl.tensor:
    """Which groups may hold a token ahead of the cut."""
    earlier = tl.arange(0, maxima.shape[0]) <= (cut.token - 1) >> 6
    return (maxima > cut.logit) | ((maxima == cut.logit) & earlier)


@triton.jit
def into_lanes(by_group: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Deal the groups out in turn to lanes, [depth, LANES]. A lane opens one group at a time.

    Likely tokens crowd the low ids, and this spreads them over the lanes.
    """
    return tl.reshape(by_group, (by_group.shape[0] // LANES, LANES))
