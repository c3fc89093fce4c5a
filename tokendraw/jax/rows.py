"""One row's logits under its temperature and min-p."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tokendraw.interface.limits import FLOAT32_MAX

from .floats import INFINITE_KEY, NAN_KEY, key_of, rounded, value_of
from .tallies import Place, highest

_LONGEST_RUN = 8192  # that XLA reduces on a GPU without splitting it
_BLOCKS = 64  # which the usual vocabularies and meshes both divide evenly


def in_blocks(logits: Array, vocab_size: int) -> Array:
    """A long row as [blocks, ids], with -inf for padding.

    Where XLA splits a reduction by itself, it computes each operand apart or through memory.
    """
    if len(logits) > vocab_size:
        logits = jnp.where(lax.iota(jnp.int32, len(logits)) < vocab_size, logits, -jnp.inf)
    if len(logits) > _LONGEST_RUN:
        logits = jnp.pad(logits, (0, -len(logits) % _BLOCKS), constant_values=-jnp.inf)
        logits = logits.reshape(_BLOCKS, -1)
    return lax.optimization_barrier(logits)


class Row(NamedTuple):
    """Each pass works from the logits anew: that is quicker than reading stored weights."""

    logits: Array
    peak: Array  # the highest key
    lowest: Array  # the key that a token must reach to be possible
    shrink: Array  # a power of two
    scale: Array  # 1 / (temperature * shrink)

    @staticmethod
    def of(logits: Array, temperature: Array | float = 1.0) -> "Row":
        peak = highest(jnp.where(jnp.isnan(logits), NAN_KEY, key_of(logits)))
        only_peak = (peak == INFINITE_KEY) | (key_of(temperature) == 0)
        # Logits may differ by more than float32 holds, and 1 / temperature may be subnormal.
        shrink = jnp.where(temperature > 1, jnp.float32(2.0**-8), jnp.float32(1))
        scale = jnp.minimum(1 / jnp.abs(temperature * shrink), FLOAT32_MAX)
        return Row(logits, peak, jnp.where(only_peak, peak, 1 - INFINITE_KEY), shrink, scale)

    def under_min_p(self, min_p: Array) -> "Row":
        least_level = jnp.log(min_p)
        edge = key_of(
            rounded(self._shrunk(value_of(self.peak)) + rounded(least_level / self.scale))
            / self.shrink
        )
        edge += (self.levels(value_of(edge)) < least_level).astype(jnp.int32)  # it was rounded down
        edge = jnp.where(min_p == 1, self.peak, jnp.minimum(edge, self.peak))
        return self._replace(lowest=jnp.maximum(self.lowest, edge))

    def places(self) -> Place:
        shape = self.logits.shape
        ids = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        if len(shape) == 2:
            ids += lax.broadcasted_iota(jnp.int32, shape, 0) * shape[1]
        return Place(key_of(self.logits), ids)

    def look_up(self, ids: Array) -> Place:
        """An id out of range has the logit -inf."""
        inside = (ids >= 0) & (ids < self.logits.size)
        logits = self.logits[jnp.unravel_index(ids, self.logits.shape)]
        return Place(jnp.where(inside, key_of(logits), -INFINITE_KEY), ids)

    def holds(self, place: Place) -> Array:
        return place.key >= self.lowest

    def levels(self, logits: Array) -> Array:
        """`(logit - peak) / T`, for tokens that the row holds."""
        return (self._shrunk(logits) - self._shrunk(value_of(self.peak))) * self.scale

    def weights(self, logits: Array | None = None) -> Array:
        return jnp.exp(self.levels(self.logits if logits is None else logits))

    def _shrunk(self, logits: Array) -> Array:
        return jnp.minimum(logits.astype(jnp.float32), FLOAT32_MAX) * self.shrink
