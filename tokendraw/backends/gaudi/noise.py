"""The noise of `tokendraw.interface.noise`, from the same bits, in int32 and float32 alone."""

import torch
from torch import Tensor

from ...interface.limits import GROUP
from ...interface.noise import (
    MIX_MULTIPLIERS,
    PHILOX_KEY_STEPS,
    PHILOX_MULTIPLIERS,
    PHILOX_ROUNDS,
    Purpose,
)
from .words import HALF, Word, add, join, multiply, multiply_wide, split, xor

_SERIES_BELOW = 1 / 32  # five terms are then exact to float32


def noise_keys(
    seed_low: Tensor,
    seed_high: Tensor,
    step: Tensor,
    sample_index: Tensor,
    purpose: Purpose = Purpose.DRAW,
) -> Tensor:
    """The bits of a draw's four keys, int32 [rows, 4], from int32 columns [rows, 1]."""
    counter = (step, sample_index, torch.full_like(step, int(purpose)), torch.zeros_like(step))
    c0, c1, c2, c3 = (split(bits) for bits in counter)
    k0, k1 = split(seed_low), split(seed_high)
    step0, step1 = ((bits & HALF, bits >> 16) for bits in PHILOX_KEY_STEPS)
    for _ in range(PHILOX_ROUNDS):
        a_low, a_high = multiply_wide(c0, PHILOX_MULTIPLIERS[0])
        b_low, b_high = multiply_wide(c2, PHILOX_MULTIPLIERS[1])
        c0, c1, c2, c3 = xor(xor(b_high, c1), k0), b_low, xor(xor(a_high, c3), k1), a_low
        k0, k1 = add(k0, step0), add(k1, step1)
    return torch.cat([join(word) for word in (c0, c1, c2, c3)], 1)


def mix(index: Tensor, a: Word, b: Word) -> Word:
    """Hash int32 indices under two key words."""
    x = add(multiply(split(index), MIX_MULTIPLIERS[0]), a)
    x = multiply(Word(x.low ^ x.high, x.high), MIX_MULTIPLIERS[1])
    shifted = Word((x.low >> 15) | ((x.high * 2) & HALF), x.high >> 15)
    return multiply(xor(xor(x, shifted), b), MIX_MULTIPLIERS[2])


def exponential(word: Word) -> Tensor:
    """The Exp(1) value of a word. Small ones come from a series: `log1p` may lose them here."""
    low, high = (word.low.float() + 0.5) * 2.0**-32, word.high.float() * 2.0**-16
    below, above = high + low, (1 - high) - low
    series = below * (1 + below * (1 / 2 + below * (1 / 3 + below * (1 / 4 + below * (1 / 5)))))
    return torch.where(below < _SERIES_BELOW, series, -above.log())


def token_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """E(token), float32 [rows, vocab_size], from the keys' bits, int32 [rows, 4]."""
    k0, k1, k2, k3 = (split(keys[:, column, None, None]) for column in range(4))
    group = torch.arange(-(-vocab_size // GROUP), dtype=torch.int32, device=keys.device)[:, None]
    lane = torch.arange(GROUP, dtype=torch.int32, device=keys.device)
    floor = exponential(mix(2 * group, k2, k3)) * (1 / GROUP)
    leader = mix(2 * group + 1, k2, k3).high >> 10
    excess = exponential(mix(group * GROUP + lane, k0, k1))
    noise = (floor + excess.masked_fill(lane == leader, 0)).flatten(1)
    return noise[:, :vocab_size].clone() if vocab_size % GROUP else noise
