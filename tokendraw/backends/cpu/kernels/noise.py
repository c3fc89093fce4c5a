"""The contract's noise. Scalar words are 32-bit values held in int64."""

import math
from typing import Any, NamedTuple

import numpy as np

from ....interface.limits import GROUP
from ....interface.noise import (
    MIX_MULTIPLIERS,
    PHILOX_KEY_STEPS,
    PHILOX_MULTIPLIERS,
    PHILOX_ROUNDS,
    WORD,
)
from ..simd.lanes import Lanes, convert, lane_numbers, view, where
from ..simd.native import compiled, inlined


class Keys(NamedTuple):
    token_a: int
    token_b: int
    group_a: int
    group_b: int


@inlined
def philox(c0: Any, c1: Any, c2: Any, c3: Any, k0: int, k1: int) -> tuple[Any, Any, Any, Any]:
    """For scalar counters, or for uint64 lanes. Only the low 32 bits of each argument count."""
    for _ in range(PHILOX_ROUNDS):
        a, b = (c0 & WORD) * PHILOX_MULTIPLIERS[0], (c2 & WORD) * PHILOX_MULTIPLIERS[1]
        c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b, a >> 32 ^ c3 ^ k1, a
        k0, k1 = k0 + PHILOX_KEY_STEPS[0], k1 + PHILOX_KEY_STEPS[1]
    return c0 & WORD, c1 & WORD, c2 & WORD, c3 & WORD


@compiled
def noise_keys(seed: int, step: int, sample_index: int, purpose: int) -> Keys:
    return Keys(*philox(step, sample_index, purpose, int(np.int64(0)), seed, seed >> 32))


@inlined
def _mix(index: Any, a: int, b: int) -> Any:
    """For a scalar, or for uint32 lanes."""
    x = (index * MIX_MULTIPLIERS[0] + a) & WORD
    x = ((x ^ x >> 16) * MIX_MULTIPLIERS[1]) & WORD
    return ((x ^ x >> 15 ^ b) * MIX_MULTIPLIERS[2]) & WORD


@inlined
def _exponential(word: int) -> float:
    return -math.log(1 - (word + 0.5) / 2.0**32)  # float64 holds the difference exactly


@inlined
def group_noise(keys: Keys, group: int) -> tuple[float, int]:
    """A group's floor, and the lane of its leader."""
    floor = _exponential(_mix(2 * group, keys.group_a, keys.group_b)) / GROUP
    return floor, _mix(2 * group + 1, keys.group_a, keys.group_b) >> 26


@inlined
def token_noise(keys: Keys, token: int, floor: float, leader: int) -> float:
    if token % GROUP == leader:
        return floor
    return floor + _exponential(_mix(token, keys.token_a, keys.token_b))


@compiled
def noise_of(keys: Keys, token: int) -> float:
    """`token_noise` where the group's noise is not at hand."""
    floor, leader = group_noise(keys, token // GROUP)
    return token_noise(keys, token, floor, leader)


@inlined
def _exponential_bounds(indices: Lanes, a: int, b: int) -> Lanes:
    """Lower bounds that need no logarithm, and are tight where it matters: -log(1 - v) >= v."""
    words = _mix(view(indices, np.uint32), a, b)
    return convert(view(words >> 8, np.int32), np.float32) * 2.0**-24


@inlined
def floor_bounds(keys: Keys, block: int) -> Lanes:
    """At most the floors of the 64 groups from `block` on."""
    indices = (lane_numbers() + block) * 2
    return _exponential_bounds(indices, keys.group_a, keys.group_b) * (1 / GROUP)


@inlined
def group_bounds(keys: Keys, group: int, floor: float, leader: int) -> Lanes:
    """At most the noise of a group's tokens."""
    excess = _exponential_bounds(lane_numbers() + group * GROUP, keys.token_a, keys.token_b)
    return where(lane_numbers() == leader, 0, excess) + floor


@inlined
def noise_bounds(keys: Keys, tokens: Lanes) -> Lanes:
    """At most the noise of any 64 tokens, given as int32."""
    doubled = tokens >> 6 << 1
    floors = _exponential_bounds(doubled, keys.group_a, keys.group_b) * (1 / GROUP)
    leaders = view(_mix(view(doubled + 1, np.uint32), keys.group_a, keys.group_b) >> 26, np.int32)
    excess = _exponential_bounds(tokens, keys.token_a, keys.token_b)
    return where(leaders == (tokens & GROUP - 1), 0, excess) + floors
