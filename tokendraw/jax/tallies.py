"""Sums and searches along a row that give the same bits in whatever order a device reduces it.

Floats added in another order round differently, so each weight is rounded to a multiple of 2^-35,
and summed as integers. A row is one block, or [blocks, ids] of up to 2^14 tokens each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LAST_ID = 2**31 - 1
_NO_WEIGHT = np.float32(-1)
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
    high = jnp.floor(scaled)
    return _nearest(high), _nearest(jnp.minimum((scaled - high) * 2.0**18, 2.0**18 - 1))


def _nearest(value: Array) -> Array:
    """The nearest integer, under 2^23. A cast would spend four more instructions on saturating."""
    return lax.bitcast_convert_type(value + 2.0**23, jnp.uint32) - np.float32(2**23).view(np.uint32)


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
    best = None if scores is None else (scores, ids)
    partials = [_Partial.of(jnp.where(among, weights, _NO_WEIGHT), counted) for among in chosen]
    best, partials = _reduce(best, partials, _Partial.plus, _Partial.of(_NO_WEIGHT, counted))
    sums = [_widened(*partial.digits()) for partial in partials]
    if jax.tree.leaves((best, sums))[0].ndim:
        best, sums = _reduce(best, sums, _added, Tally(*np.zeros(4, np.uint32)))
    return best and best[1], sums


class _Partial(NamedTuple):
    """A sum within a block, and a weight that has yet to be added to it.

    The reduction itself splits each weight into digits. If they were its operands, XLA would
    write the weights to memory, so as not to compute them for each.
    """

    weight: Array
    sums: tuple[Any, Array, Array]  # the count of tokens, if it is wanted, and two digits

    @staticmethod
    def of(weight: Any, counted: bool) -> "_Partial":
        zero = jnp.zeros_like(weight, jnp.uint32) if weight.ndim else np.uint32(0)
        return _Partial(weight, (zero if counted else None, zero, zero))

    def digits(self) -> tuple[Any, Array, Array]:
        count = None if self.sums[0] is None else (self.weight >= 0).astype(jnp.uint32)
        return _added(self.sums, (count, *_digits(jnp.maximum(self.weight, 0))))

    def plus(self, other: "_Partial") -> "_Partial":
        return _Partial(other.weight, _added(self.digits(), other.sums))


def _added(a: _Tree, b: _Tree) -> _Tree:
    return jax.tree.map(lax.add, a, b)


def _reduce(
    best: Any, sums: list[_Tree], add: Callable[[_Tree, _Tree], _Tree], zero: _Tree
) -> tuple[Any, list[_Tree]]:
    def merge(a: tuple, b: tuple) -> tuple:
        (first, second), added = (a[0], b[0]), list(map(add, a[1], b[1]))
        if first is None:
            return None, added
        wins = (first[0] > second[0]) | (first[0] == second[0]) & (first[1] < second[1])
        return select(wins, first, second), added

    loser = best and (np.array(-(2**31), best[0].dtype), np.int32(LAST_ID))
    last_axis = jax.tree.leaves((best, sums))[0].ndim - 1
    return lax.reduce((best, sums), (loser, [zero] * len(sums)), merge, (last_axis,))


def highest(keys: Array) -> Array:
    return lax.optimization_barrier(keys.max(-1)).max()  # or XLA would merge the two


def select(condition: Array, a: _Tree, b: _Tree) -> _Tree:
    return jax.tree.map(lambda x, y: lax.select(condition, x, y), a, b)
