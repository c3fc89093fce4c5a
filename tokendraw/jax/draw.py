"""Gumbel-max, with top-k and top-p by rejection under the same noise: no sort and no cut-off.

In each pass, the scores and the weights are masked by two spellings of one comparison. XLA would
write a mask that both shared to memory, at the cost of another pass.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .filters import Bracket, Filters
from .floats import value_of
from .noise import Words, token_noise
from .records import Plan
from .rows import Row
from .tallies import Place, Tally, race, select

_ROUNDING = 1 + 2**-20  # more than a mass less a weight can be off by


class _Round(NamedTuple):
    done: Array
    winner: Place
    bracket: Bracket


def draw(
    row: Row, filters: Filters, keys: Words, greedy: Array, failed: Array, plan: Plan
) -> Array:
    """The token's id, or 0 for a failed row."""
    greedy |= (filters.top_k == 1) | (filters.share == 0)
    row = row._replace(lowest=jnp.where(greedy, row.peak, row.lowest))
    places = row.places()
    levels = jnp.where(places.key > row.lowest - 1, row.levels(row.logits), -jnp.inf)
    # -E / weight is in the order of the contract's score, and needs no logarithm.
    scores = -jnp.exp(-levels) * jnp.where(greedy, 1, token_noise(keys, places.id))
    token, (whole,) = race(scores, places.id, row.weights(), [row.holds(places)], plan.with_top_k)

    def surely_kept(winner: Place, rivals: Tally, bracket: Bracket) -> Array:
        """Even if all the others in its race are ahead of it. That often saves a pass."""
        others = rivals.mass() * _ROUNDING - row.weights(value_of(winner.key))
        return (rivals.tokens <= filters.top_k) & (others < filters.share * bracket.least)

    def one_round(state: _Round) -> _Round:
        """One pass weighs what is ahead of the winner, and finds who wins among those."""
        done, winner, bracket = state
        places, weights = row.places(), row.weights()
        chosen = [places.ahead_of(winner)]
        if plan.with_top_k:
            chosen.append(row.holds(places) & (weights >= bracket.pivot()))
        rivals = jnp.where(winner.behind(places), scores, -jnp.inf)
        token, (ahead, *reaching) = race(rivals, places.id, weights, chosen, plan.with_top_k)
        if plan.with_top_k:
            bracket = bracket.narrowed(reaching[0], filters.top_k)
        successor, stays = row.look_up(token), done | filters.keep(ahead, bracket.most)
        done |= filters.keep(ahead, bracket.least) | ~stays & surely_kept(successor, ahead, bracket)
        return _Round(done, select(stays, winner, successor), bracket)

    winner, bracket = row.look_up(jnp.where(failed, 0, token)), Bracket.of(whole, filters.top_k)
    state = _Round(greedy | failed | surely_kept(winner, whole, bracket), winner, bracket)
    if plan.first_round_unasked:
        state = one_round(state)
    return lax.while_loop(lambda state: ~state.done, one_round, state).winner.id
