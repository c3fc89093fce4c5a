"""The noise and the filters once more, in NumPy, sharing no code with any backend."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint32]
Reals = NDArray[np.float64]

_SEEDS_SEARCHED = 2**17


def philox(counter: Sequence[ArrayLike], key: Sequence[ArrayLike]) -> list[Words]:
    """Philox4x32-10. Each word is a number or a flat array."""
    words = np.broadcast_arrays(*(np.array(word, np.uint64, ndmin=1) for word in (*counter, *key)))
    c0, c1, c2, c3, k0, k1 = words
    for _ in range(10):
        high0, low0 = np.divmod(c0 * np.uint64(0xD2511F53), np.uint64(2**32))
        high1, low1 = np.divmod(c2 * np.uint64(0xCD9E8D57), np.uint64(2**32))
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [word.astype(np.uint32) for word in (c0, c1, c2, c3)]


def keys(seed: int, step: int = 0, sample_index: int = 0) -> list[Words]:
    high, low = divmod(seed % 2**64, 2**32)
    return philox((step, sample_index, 0, 0), (low, high))


def mix(index: ArrayLike, a: Words, b: Words) -> Words:
    x = np.array(index, np.uint32, ndmin=1) * np.uint32(0x9E3779B1) + a
    x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
    return (x ^ (x >> 15) ^ b) * np.uint32(0x735A2D97)


def exponential(word: Words) -> Reals:
    return -np.log1p(-(word + 0.5) / 2**32)


def noise(tokens: ArrayLike, key_words: Sequence[Words]) -> Reals:
    """E(token), for many tokens under one draw's keys, or for one token under many."""
    k0, k1, k2, k3 = key_words
    group, lane = np.divmod(tokens, 64)
    floor = exponential(mix(2 * group, k2, k3)) / 64
    leads = mix(2 * group + 1, k2, k3) >> 26 == lane
    return np.where(leads, floor, floor + exponential(mix(tokens, k0, k1)))


def levels(logits: ArrayLike, temperature: float = 1.0) -> Reals:
    """`(logit - max) / T` of one row, for a temperature above 0."""
    row = np.asarray(logits, np.float64)
    if np.isposinf(row).any():
        row = np.where(np.isposinf(row), 0.0, -np.inf)
    return (row - row.max()) / float(np.float32(temperature))


def scores(row_levels: Reals, seed: int) -> Reals:
    """The score of each token at step 0."""
    return row_levels - np.log(noise(np.arange(len(row_levels)), keys(seed)))


def probabilities(
    logits: ArrayLike,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Reals:
    """The distribution that one row is to be drawn from."""
    weights = np.exp(levels(logits, temperature))
    order = np.argsort(-np.asarray(logits, np.float64), kind="stable")
    kept = order[weights[order] >= np.float32(min_p)][:top_k]
    if top_p < 1:
        through = np.cumsum(weights[kept]) / weights[kept].sum()
        kept = kept[: 1 + np.count_nonzero(through < float(np.float32(top_p)) * (1 - 2**-20))]
    result = np.zeros_like(weights)
    result[kept] = weights[kept] / weights[kept].sum()
    return result


def seed_that_draws(row_levels: Reals, token: int) -> int | None:
    """A seed under which `token` clearly wins the unfiltered row at step 0, if one is found.

    One draw under that seed shows whether a filter keeps the token.
    """
    for seed in _luckiest_seeds(token):
        by_token = scores(row_levels, seed)
        if np.flatnonzero(by_token > by_token.max() - 0.01).tolist() == [token]:
            return seed
    return None


@cache
def _luckiest_seeds(token: int) -> list[int]:
    _, _, k2, k3 = _searched_keys()
    group, lane = divmod(token, 64)
    seeds = np.flatnonzero(mix(2 * group + 1, k2, k3) >> 26 == lane)
    return seeds[np.argsort(mix(2 * group, k2[seeds], k3[seeds]))[:16]].tolist()


@cache
def _searched_keys() -> list[Words]:
    return philox((0, 0, 0, 0), (np.arange(_SEEDS_SEARCHED), 0))
