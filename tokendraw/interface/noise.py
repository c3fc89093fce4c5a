"""The noise that seeds stand for. Every backend computes these same bits, in its own way.

Words are unsigned 32-bit values held in int64 tensors. Changing anything here changes every
user's text.
"""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from .limits import GROUP

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
MIX_MULTIPLIERS = (0x9E3779B1, 0x21F0AAAD, 0x735A2D97)
WORD = 0xFFFFFFFF


class Purpose(IntEnum):
    """The third counter word, which keeps a step's random choices independent of each other."""

    DRAW = 0
    ACCEPT_DRAFT = 1
    DRAW_AFTER_REJECTION = 2
    XTC_COIN = 3
    WATERMARK_KEY = 4


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Philox4x32-10 of four counter words under two key words, of any integer dtype."""
    c0, c1, c2, c3 = (word.long() & WORD for word in counter)
    k0, k1 = (word.long() & WORD for word in key)
    for _ in range(PHILOX_ROUNDS):
        a, b = c0 * PHILOX_MULTIPLIERS[0], c2 * PHILOX_MULTIPLIERS[1]
        c0, c1, c2, c3 = (b >> 32 ^ c1 ^ k0) & WORD, b & WORD, (a >> 32 ^ c3 ^ k1) & WORD, a & WORD
        k0, k1 = k0 + PHILOX_KEY_STEPS[0], k1 + PHILOX_KEY_STEPS[1]
    return c0, c1, c2, c3


def noise_keys(
    seed_low: Tensor,
    seed_high: Tensor,
    step: Tensor,
    sample_index: Tensor,
    purpose: Purpose = Purpose.DRAW,
) -> tuple[Tensor, ...]:
    """The four words from which all of one draw's noise follows."""
    zero = torch.zeros_like(step)
    return philox((step, sample_index, zero + int(purpose), zero), (seed_low, seed_high))


def coin(
    seed_low: Tensor, seed_high: Tensor, step: Tensor, sample_index: Tensor, purpose: Purpose
) -> Tensor:
    """A float32 uniform in [0, 1): the top 24 bits of the first key. Under a chance, it hits."""
    return (noise_keys(seed_low, seed_high, step, sample_index, purpose)[0] >> 8).float() * 2.0**-24


def mix(index: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Hash an index under two key words."""
    x = (index * MIX_MULTIPLIERS[0] + a) & WORD
    x = ((x ^ x >> 16) * MIX_MULTIPLIERS[1]) & WORD
    return ((x ^ x >> 15 ^ b) * MIX_MULTIPLIERS[2]) & WORD


def exponential(word: Tensor, dtype: torch.dtype) -> Tensor:
    """The Exp(1) value of a word, precise at both ends even in float32."""
    below, above = (word.to(dtype) + 0.5) / 2**32, ((word ^ WORD).to(dtype) + 0.5) / 2**32
    return -torch.where(below < 0.5, torch.log1p(-below), torch.log(above))


def token_noise(keys: Sequence[Tensor], vocab_size: int, dtype: torch.dtype) -> Tensor:
    """E(token) for every token, [rows, vocab_size], from four keys of shape [rows, 1].

    The least of a group's 64 values is drawn first, and the other 63 exceed it by Exp(1) amounts.
    That is the law of 64 independent values, and yet one hash bounds the whole group.
    """
    k0, k1, k2, k3 = (key[..., None] for key in keys)
    group = torch.arange(-(-vocab_size // GROUP), device=k0.device)[:, None]
    lane = torch.arange(GROUP, device=k0.device)
    floor = exponential(mix(2 * group, k2, k3), dtype) / GROUP
    leader = mix(2 * group + 1, k2, k3) >> 26
    excess = exponential(mix(group * GROUP + lane, k0, k1), dtype)
    return (floor + excess.masked_fill(lane == leader, 0)).flatten(1)[:, :vocab_size]
