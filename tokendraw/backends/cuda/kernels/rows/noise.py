"""The noise of `tokendraw.interface.noise`, in Triton."""

from typing import NamedTuple

import triton
import triton.language as tl

from .....interface.noise import MIX_MULTIPLIERS
from ..base.constants import GROUP, LN2
from ..base.primitives import log2, opaque
from .settings import Settings

_SPREAD = tl.constexpr(MIX_MULTIPLIERS[0])
_FIRST = tl.constexpr(MIX_MULTIPLIERS[1])
_SECOND = tl.constexpr(MIX_MULTIPLIERS[2])
_LOG_ERROR = tl.constexpr(2.0**-22)  # the most by which `log2` errs; taken off, so E errs downwards


class Keys(NamedTuple):
    token_a: tl.tensor
    token_b: tl.tensor
    group_a: tl.tensor
    group_b: tl.tensor


@triton.jit
def noise_keys(settings: Settings, purpose: tl.tensor) -> Keys:
    step, sample_index = settings.step.to(tl.uint32), settings.sample_index.to(tl.uint32)
    zero = tl.zeros((), tl.uint32)
    a, b, c, d = tl.philox(settings.seed, step, sample_index, (zero + purpose).to(tl.uint32), zero)
    return Keys(a, b, c, d)


@triton.jit
def coin(settings: Settings, purpose: tl.constexpr) -> tl.tensor:
    return (noise_keys(settings, purpose).token_a >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _mix(index: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    x = index.to(tl.uint32) * _SPREAD + a
    x = (x ^ (x >> 16)) * _FIRST
    return (x ^ (x >> 15) ^ b) * _SECOND


@triton.jit
def minus_log(v: tl.tensor, u: tl.tensor) -> tl.tensor:
    """-log(u), where v is 1 - u: by a series near 0, and elsewhere by the logarithm.

    Both err downwards, so the larger is the better. A choice by predicate would cost more: there
    are few registers for those, and the compiler would then take a thread's tokens one by one.
    """
    series = tl.fma(v, tl.fma(v, tl.fma(v, tl.fma(v, 0.2, 0.25), 1 / 3), 0.5), 1.0)
    return tl.maximum(v * series, tl.fma(log2(u), -LN2, -_LOG_ERROR))


@triton.jit
def _exponential(word: tl.tensor) -> tl.tensor:
    v = tl.fma(word.to(tl.float32), 2.0**-32, 2.0**-33)
    return minus_log(v, tl.fma((word ^ 0xFFFFFFFF).to(tl.float32), 2.0**-32, 2.0**-33))


@triton.jit
def least_noise(keys: Keys, group: tl.tensor) -> tl.tensor:
    """A cheap bound under the E of all of a group's tokens: -log(1 - v) is at least v."""
    word = _mix(2 * group, opaque(keys.group_a), keys.group_b)
    return tl.fma(word.to(tl.float32), 2.0**-32 / GROUP, 2.0**-33 / GROUP)


@triton.jit
def token_noise(keys: Keys, group: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """E, the Exp(1) whose -log is the Gumbel noise, for token `lane` of `group`; they broadcast.

    The group's least E is Exp(1) / 64, and goes to its leader. The others add an Exp(1) to it.
    """
    least = _exponential(_mix(2 * group, keys.group_a, keys.group_b)) * (1 / GROUP)
    leader = (_mix(2 * group + 1, keys.group_a, keys.group_b) >> 26).to(tl.float32)
    excess = _exponential(_mix(group * GROUP + lane, keys.token_a, keys.token_b))
    follows = tl.minimum(tl.abs(lane.to(tl.float32) - leader), 1.0)
    return tl.fma(excess, follows, least)
