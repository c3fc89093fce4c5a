"""The noise of `tokendraw.interface.noise`, from the same bits, in int32 and float32 alone."""

from collections.abc import Sequence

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
from ...interface.rows import RowSettings
from .words import HALF, Word, add, digits, join, multiply, multiply_wide, split, xor

_SERIES_BELOW = 1 / 32  # five terms are then exact to float32


def philox(counter: Sequence[Word], k0: Word, k1: Word) -> list[Word]:
    """Philox4x32-10 of words that broadcast to [rows, n], under keys [rows, 1].

    The two halves of a round lie side by side in one tensor, which halves the operations.
    """
    side = torch.arange(2, dtype=torch.int32, device=k0.low.device).view(2, 1, 1)
    rounds = torch.arange(PHILOX_ROUNDS, dtype=torch.int32, device=side.device).view(-1, 1, 1, 1)

    def by_side(first: int, second: int) -> Tensor:
        return side * (second - first) + first

    multipliers = [by_side(*pair) for pair in zip(*map(digits, PHILOX_MULTIPLIERS), strict=True)]
    step_low = by_side(*(step & HALF for step in PHILOX_KEY_STEPS))
    step_high = by_side(*(step >> 16 for step in PHILOX_KEY_STEPS))
    keys = add(_side_by_side(k0, k1), (rounds * step_low, rounds * step_high))
    even, odd = _side_by_side(counter[0], counter[2]), _side_by_side(counter[1], counter[3])
    for key in zip(keys.low.unbind(), keys.high.unbind(), strict=True):
        low, high = multiply_wide(even, multipliers)
        even, odd = xor(xor(_swapped(high), odd), Word(*key)), _swapped(low)
    return [Word(word.low[index], word.high[index]) for index in (0, 1) for word in (even, odd)]


def noise_keys(
    seed_low: Tensor,
    seed_high: Tensor,
    step: Tensor,
    sample_index: Tensor,
    purpose: Purpose | Tensor = Purpose.DRAW,
) -> Tensor:
    """The bits of a draw's four keys, int32 [rows, 4], from int32 columns [rows, 1]."""
    purposes = purpose if isinstance(purpose, Tensor) else torch.full_like(step, int(purpose))
    counter = [split(bits) for bits in (step, sample_index, purposes, torch.zeros_like(step))]
    return torch.cat([join(word) for word in philox(counter, split(seed_low), split(seed_high))], 1)


def keys_by_purpose(settings: RowSettings) -> tuple[Tensor, ...]:
    """One Philox call serves all purposes, since its cost here is its number of operations."""
    rows, count = len(settings.step), len(Purpose)
    columns = settings.seed_low, settings.seed_high, settings.step, settings.sample_index
    seed_low, seed_high, step, sample_index = (column.repeat(count, 1) for column in columns)
    purposes = torch.arange(count * rows, dtype=torch.int32, device=step.device)[:, None] // rows
    keys = noise_keys(seed_low, seed_high, step, sample_index, purposes)
    return tuple(part.clone() for part in keys.split(rows))


def coin(keys: Tensor) -> Tensor:
    """float32 [rows, 1], from the keys' bits."""
    return ((keys[:, :1] >> 8) & 0xFFFFFF).float() * 2.0**-24


def mix(index: Tensor, a: Word, b: Word) -> Word:
    """Hash int32 indices under two key words."""
    x = add(multiply(split(index), MIX_MULTIPLIERS[0]), a)
    x = multiply(Word(x.low ^ x.high, x.high), MIX_MULTIPLIERS[1])
    shifted = Word((x.low >> 15) | ((x.high * 2) & HALF), x.high >> 15)
    return multiply(xor(xor(x, shifted), b), MIX_MULTIPLIERS[2])


def exponential(word: Word) -> Tensor:
    """The Exp(1) value of a word."""
    low, high = (word.low.float() + 0.5) * 2.0**-32, word.high.float() * 2.0**-16
    return minus_log((1 - high) - low, high + low)


def minus_log(u: Tensor, complement: Tensor | None = None) -> Tensor:
    """-log u. Small values come from a series in 1 - u: `log` and `log1p` may lose them here."""
    v = 1 - u if complement is None else complement
    series = v * (1 + v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v * (1 / 5)))))
    return torch.where(v < _SERIES_BELOW, series, -u.log())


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


def _side_by_side(first: Word, second: Word) -> Word:
    halves = torch.broadcast_tensors(*first, *second)
    return Word(torch.stack(halves[::2]), torch.stack(halves[1::2]))


def _swapped(word: Word) -> Word:
    return Word(word.low.flip(0), word.high.flip(0))
