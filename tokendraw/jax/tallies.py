"""Sums and searches along a row that give the same bits in whatever order a device reduces it.

Floats added in another order round differently, so each weight is rounded to a multiple of 2^-35,
and summed as integers. A row is one block, or [blocks, ids] of up to 2^14 tokens each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LAST_ID = 2**31 - 1
_Tree = TypeVar("_Tree")


class Place(NamedTuple):
    """A token, or a cut between tokens, in the order of higher logit and then lower id."""

    key: Array
    id: Array

    def ahead_of(self, other: "Place") -> Array:
        return self.key + (self.id < other.id).astype(jnp.int32) > other.key

    def behind(self, other: "Place") -> Array:
        return other.key > self.key - (other.id < self.id).astype(jnp.int32)


class Tally(NamedTuple):
    """A count of tokens, and their mass in 12-bit digits: those of 2^20 tokens fit a uint32."""

    tokens: Array
    high: Array  # in units of 2^-11
    middle: Array  # 2^-23
    low: Array  # 2^-35

    def plus(self, times: Array, weight: Array) -> "Tally":
        """With so many more tokens of this weight."""
        added = _widened(1, *_digits(weight))
        return Tally(*(own + times * each for own, each in zip(self, added, strict=True)))

    def mass(self) -> Array:
        """In float32. The carries go first, so that a larger mass never comes out smaller."""
        middle = self.middle + (self.low >> 12)
        fraction = (middle & 0xFFF) << 12 | self.low & 0xFFF
        high = (self.high + (middle >> 12)).astype(jnp.float32)
        return high * 2.0**-11 + fraction.astype(jnp.float32) * 2.0**-35


def _digits(weight: Array) -> tuple[Array, Array]:
    """Of a weight in [0, 2), in units of 2^-17 and 2^-35. Within a block, two digits will do."""
    scaled = weight * 2.0**17
    high = scaled.astype(jnp.uint32)
    low = jnp.minimum((scaled - high.astype(jnp.float32)) * 2.0**18 + 0.5, 2.0**18 - 1)
    return high, low.astype(jnp.uint32)


def _widened(tokens: Any, high: Array, low: Array) -> Tally:
    tokens = jnp.zeros_like(high) if tokens is None else tokens
    return Tally(tokens, high >> 6, (high & 0x3F) * 64 + (low >> 12), low & 0xFFF)


def tally(weights: Array, *chosen: Array) -> list[Tally]:
    """For each set of chosen tokens, in one pass."""
    return race(None, None, weights, chosen)[1]


def race(
    scores: Array | None,
    ids: Any,
    weights: Array | None = None,
    chosen: Sequence[Array] = (),
    counted: bool = True,
) -> tuple[Any, list[Tally]]:
    """The id with the highest score, the lowest among equals; and `tally`, in the same pass."""
    digits = [
        (among.astype(jnp.uint32) if counted else None, *_digits(jnp.where(among, weights, 0)))
        for among in chosen
    ]
    best, digits = _reduce(None if scores is None else (scores, ids), digits)
    sums = [_widened(*parts) for parts in digits]
    if jax.tree.leaves((best, sums))[0].ndim:
        best, sums = _reduce(best, sums)
    return best and best[1], sums


def _reduce(best: Any, sums: Any) -> tuple[Any, Any]:
    def merge(a: tuple, b: tuple) -> tuple:
        (first, second), added = (a[0], b[0]), jax.tree.map(lax.add, a[1], b[1])
        if first is None:
            return None, added
        wins = (first[0] > second[0]) | (first[0] == second[0]) & (first[1] < second[1])
        return select(wins, first, second), added

    loser = best and (np.array(-(2**31), best[0].dtype), np.int32(LAST_ID))
    zeros = jax.tree.map(lambda _: np.uint32(0), sums)
    last_axis = jax.tree.leaves((best, sums))[0].ndim - 1
    return lax.reduce((best, sums), (loser, zeros), merge, (last_axis,))


def highest(keys: Array) -> Array:
    return lax.optimization_barrier(keys.max(-1)).max()  # or XLA would merge the two


def select(condition: Array, a: _Tree, b: _Tree) -> _Tree:
    return jax.tree.map(lambda x, y: lax.select(condition, x, y), a, b)
