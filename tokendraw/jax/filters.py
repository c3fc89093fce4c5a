"""Top-k and top-p: whether they keep a token, and exactly where they cut."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tokendraw.interface.limits import MAX_VOCAB_SIZE, TOP_P_MARGIN

from .floats import key_of, value_of
from .rows import Row
from .tallies import LAST_ID, Place, Tally, select, tally

_ID_BITS = (MAX_VOCAB_SIZE - 1).bit_length()


class Filters(NamedTuple):
    top_k: Array  # uint32; above any count if it is off
    share: Array  # of top-k's mass that may lie ahead of a token; inf if top-p is off

    @staticmethod
    def of(top_k: Array, top_p: Array) -> "Filters":
        top_k = jnp.where(top_k > 0, top_k, LAST_ID).astype(jnp.uint32)
        return Filters(top_k, jnp.where(top_p == 1, jnp.inf, top_p * TOP_P_MARGIN))

    def keep(self, ahead: Tally, mass: Array) -> Array:
        """Whether a token stays, given what is ahead of it and the mass that top-k leaves."""
        within = (ahead.tokens < self.top_k) & (ahead.mass() < self.share * mass)
        return within | (ahead.mass() == 0)

    def keep_all(self, whole: Tally) -> Array:
        return (whole.tokens <= self.top_k) & (self.share == jnp.inf)


class Bracket(NamedTuple):
    """Bounds on the mass of the k heaviest tokens, from a bisection for the k-th weight.

    They are exact, so a decision that both bounds agree on is the one that the mass would give.
    """

    least: Array
    most: Array
    low: Array  # the key of a weight that the k-th reaches
    high: Array  # and of one that it does not
    above: Tally  # of the weights that reach `high`

    @staticmethod
    def of(whole: Tally, top_k: Array) -> "Bracket":
        mass, zero = whole.mass(), jnp.zeros_like(whole.tokens, jnp.int32)
        least = jnp.where(whole.tokens <= top_k, mass, 0.5)  # the peak alone weighs 1
        # A weight of 2^-37 has no mass, like all below it.
        return Bracket(
            least,
            mass,
            zero + key_of(2.0**-37),
            zero + key_of(2.0),
            Tally(*map(jnp.zeros_like, whole)),
        )

    def pivot(self) -> Array:
        return value_of((self.low + self.high) >> 1)

    def narrowed(self, reaching: Tally, top_k: Array) -> "Bracket":
        """Given the tally of the weights that reach the pivot."""
        pivot, enough = key_of(self.pivot()), reaching.tokens >= top_k
        low, high, above = select(
            enough, (pivot, self.high, self.above), (self.low, pivot, reaching)
        )
        least, most = (
            above.plus(top_k - above.tokens, value_of(key)).mass() for key in (low, high - 1)
        )
        least = jnp.where(reaching.tokens == top_k, reaching.mass(), least)
        most = jnp.minimum(most, jnp.where(enough, reaching.mass(), jnp.inf))
        narrower = Bracket(
            jnp.maximum(least, self.least), jnp.minimum(most, self.most), low, high, above
        )
        return select(self.least < self.most, narrower, self)


def _top_k_mass(row: Row, whole: Tally, top_k: Array, wanted: Array) -> Array:
    def narrow(bracket: Bracket) -> Bracket:
        weights = row.weights()
        (reaching,) = tally(weights, row.holds(row.places()) & (weights >= bracket.pivot()))
        return bracket.narrowed(reaching, top_k)

    start = Bracket.of(whole, top_k)
    return lax.while_loop(lambda b: wanted & (b.least < b.most), narrow, start).most


class _Search(NamedTuple):
    """Places are numbered from the first, in two words: the inverted key, and the id."""

    bit: Array  # the next one to try
    number: tuple[Array, Array]  # of a place that is kept
    kept: Array  # how many tokens are ahead of that
    cut: Place  # one that is dropped
    before_cut: Array  # how many are ahead of that


def find_cut(row: Row, filters: Filters, wanted: Array) -> Place:
    """A place that has the support ahead of it, and no other token of the row.

    A bisection, of at most 52 passes. It ends once a single token lies between its bounds.
    """

    def ahead_of(cut: Place) -> Tally:
        places = row.places()
        chosen = row.holds(places) & places.ahead_of(cut)
        return tally(row.weights(), chosen)[0]

    def bisect(search: _Search) -> _Search:
        bit, (major, minor) = search.bit, search.number
        in_key = bit >= _ID_BITS
        major |= jnp.where(in_key, 1 << bit - _ID_BITS, 0)
        minor |= jnp.where(in_key, 0, 1 << bit)
        place = Place(major ^ LAST_ID, minor)
        ahead, search = ahead_of(place), search._replace(bit=bit - 1)
        return select(
            filters.keep(ahead, mass),
            search._replace(number=(major, minor), kept=ahead.tokens),
            search._replace(cut=place, before_cut=ahead.tokens),
        )

    zero = jnp.zeros_like(row.peak)
    end = Place(zero - LAST_ID, zero)
    whole = ahead_of(end)
    wanted &= ~filters.keep_all(whole)
    mass = _top_k_mass(row, whole, filters.top_k, wanted & (filters.share < jnp.inf))
    start = _Search(zero + 31 + _ID_BITS, (zero, zero), zero.astype(jnp.uint32), end, whole.tokens)
    return lax.while_loop(lambda s: wanted & (s.before_cut > s.kept + 1), bisect, start).cut
