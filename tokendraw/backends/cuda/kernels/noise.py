"""The noise of `tokendraw.interface.noise`, in Triton."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....interface.noise import MIX_MULTIPLIERS, Purpose
from .primitives import GROUP, LN2, log2, pinned

_SPREAD = tl.constexpr(MIX_MULTIPLIERS[0])
_FIRST = tl.constexpr(MIX_MULTIPLIERS[1])
_SECOND = tl.constexpr(MIX_MULTIPLIERS[2])
_DRAW = tl.constexpr(int(Purpose.DRAW))


class Keys(NamedTuple):
    token_a: tl.tensor
    token_b: tl.tensor
    group_a: tl.tensor
    group_b: tl.tensor


@triton.jit
def draw_keys(seed: tl.tensor, step: tl.tensor, sample_index: tl.tensor) -> Keys:
    zero = tl.zeros((), tl.uint32)
    a, b, c, d = tl.philox(seed, step.to(tl.uint32), sample_index.to(tl.uint32), zero + _DRAW, zero)
    return Keys(a, b, c, d)


@triton.jit
def _mix(index: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    x = index.to(tl.uint32) * _SPREAD + a
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15) ^ b) * _SECOND


@triton.jit
def _exponential(word: tl.tensor) -> tl.tensor:
    # Small values win, so they take a series; the rest take the logarithm of the complement.
    small = word < 2**28
    v = tl.fma(tl.where(small, word, word ^ 0xFFFFFFFF).to(tl.float32), 2.0**-32, 2.0**-33)
    series = tl.fma(v, tl.fma(v, tl.fma(v, tl.fma(v, 0.2, 0.25), 1 / 3), 0.5), 1.0)
    return tl.where(small, v * series, log2(v) * -LN2)


@triton.jit
def least_noise(keys: Keys, group: tl.tensor) -> tl.tensor:
    """A cheap bound under the E of all of a group's tokens: -log(1 - v) is at least v."""
    word = _mix(2 * group, pinned(keys.group_a), keys.group_b)
    return tl.fma(word.to(tl.float32), 2.0**-32 / GROUP, 2.0**-33 / GROUP)


@triton.jit
def token_noise(keys: Keys, group: tl.tensor) -> tl.tensor:
    """E for each token of these groups, [groups, 64]."""
    lane = tl.arange(0, GROUP)[None, :]
    floor = _exponential(_mix(2 * group, keys.group_a, keys.group_b)) * (1 / GROUP)
    leader = (_mix(2 * group + 1, keys.group_a, keys.group_b) >> 26).to(tl.int32)
    excess = _exponential(_mix(group[:, None] * GROUP + lane, keys.token_a, keys.token_b))
    return floor[:, None] + tl.where(lane == leader[:, None], 0.0, excess)
