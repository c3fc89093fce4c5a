"""One row's logprobs."""

import jax.numpy as jnp
from jax import Array, lax

from .floats import INFINITE_KEY, rounded, value_of
from .records import Logprobs
from .rows import Row
from .tallies import LAST_ID, Place, race, tally


def report(
    row: Row, cut: Place, token: Array, wanted: Array, named: Array | None, width: int
) -> Logprobs:
    """Of the row's tokens ahead of `cut`. Lists `wanted` of them, or reports nothing at -1."""

    def possible(place: Place) -> Array:
        return row.holds(place) & place.ahead_of(cut) & (wanted >= 0)

    def logprob(place: Place) -> Array:
        return jnp.where(
            possible(place), rounded(row.levels(value_of(place.key))) - log_mass, -jnp.inf
        )

    def list_next(state: tuple[Array, Place, Place]) -> tuple[Array, Place, Place]:
        """A pass for each listed token, as `lax.top_k` may sort the row or gather its shards."""
        count, last, listed = state
        places = row.places()
        behind = jnp.where(last.ahead_of(places), places.key, -LAST_ID)
        last = row.look_up(race(behind, places.id)[0])
        here = lax.iota(jnp.int32, width) == count
        return (
            count + 1,
            last,
            Place(*(jnp.where(here, *pair) for pair in zip(last, listed, strict=True))),
        )

    places, own = row.places(), row.look_up(token)
    weights, held = row.weights(), possible(places)
    whole, ahead = tally(weights, held, held & places.ahead_of(own))
    log_mass = jnp.log(whole.mass())

    zero = jnp.zeros_like(whole.tokens, jnp.int32)
    nothing = Place(jnp.full(width, zero - LAST_ID), jnp.full(width, zero - 1))
    length = jnp.minimum(wanted, whole.tokens.astype(jnp.int32))
    start = zero, Place(zero + INFINITE_KEY, zero - 1), nothing
    _, _, top = lax.while_loop(lambda state: state[0] < length, list_next, start)
    return Logprobs(
        chosen=jnp.where(wanted >= 0, logprob(own), jnp.nan),
        rank=jnp.where(possible(own), ahead.tokens.astype(jnp.int32) + 1, 0),
        top_ids=top.id,
        top=logprob(top),
        named=jnp.zeros(0, jnp.float32) if named is None else logprob(row.look_up(named)),
    )
