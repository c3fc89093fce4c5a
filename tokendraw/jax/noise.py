"""The contract's noise, in 32-bit words."""

from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tokendraw.interface.limits import GROUP

# As in `tokendraw.interface.noise`, which would load torch. They never change.
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
PHILOX_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
MIX_MULTIPLIERS = np.array([0x9E3779B1, 0x21F0AAAD, 0x735A2D97], np.uint32)

_ROOT_HALF_KEY = 0x3F3504F3
# log2(1 + x) / x, highest power first, from Chebyshev's nodes. It is good to 2e-7.
_LOG2_SERIES = (
    *(-0.14275974, 0.23265257, -0.24927182, 0.28728887),
    *(-0.36022517, 0.48091671, -0.72135293, 1.442695),
)

Words = tuple[Array, ...]


def _high_word(a: Array, b: np.uint32) -> Array:
    """Of the 64-bit product, from 16-bit halves."""
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def noise_keys(seed_low: Array, seed_high: Array, step: Array, sample_index: Array) -> Words:
    """Philox4x32-10: the four words from which all of one draw's noise follows."""
    m0, m1 = PHILOX_MULTIPLIERS

    def one_round(_: Array, words: Words) -> Words:
        c0, c1, c2, c3, k0, k1 = words
        counter = _high_word(c2, m1) ^ c1 ^ k0, c2 * m1, _high_word(c0, m0) ^ c3 ^ k1, c0 * m0
        return (*counter, k0 + PHILOX_KEY_STEPS[0], k1 + PHILOX_KEY_STEPS[1])

    zero = jnp.zeros_like(step)
    words = (step, sample_index, zero, zero, seed_low, seed_high)
    words = tuple(word.astype(jnp.uint32) for word in words)

    def run(words: Words, unroll: bool) -> Words:
        return lax.fori_loop(0, PHILOX_ROUNDS, one_round, words, unroll=unroll)[:4]

    # A loop is a launch for each round on an accelerator. Unrolled, it compiles slowly for a CPU.
    return lax.platform_dependent(
        words, cpu=lambda w: run(w, False), default=lambda w: run(w, True)
    )


def _mix(index: Array, a: Array, b: Array) -> Array:
    x = index * MIX_MULTIPLIERS[0] + a
    x = (x ^ x >> 16) * MIX_MULTIPLIERS[1]
    return (x ^ x >> 15 ^ b) * MIX_MULTIPLIERS[2]


def _exponential(word: Array) -> Array:
    """-log2(1 - u), with u = (word + 0.5) / 2^32. One polynomial serves both ends of the range."""
    # `~word` stands for 1 - u, and for -u if it is read as signed.
    rest, minus_u = (
        (~word).astype(dtype).astype(jnp.float32) * 2.0**-32 + 2.0**-33
        for dtype in (jnp.uint32, jnp.int32)
    )
    key = lax.bitcast_convert_type(rest, jnp.int32)
    exponent = key - _ROOT_HALF_KEY >> 23  # leaves a mantissa between 1 / sqrt(2) and sqrt(2)
    mantissa = lax.bitcast_convert_type(key - (exponent << 23), jnp.float32)
    x = jnp.where(exponent == 0, minus_u, mantissa - 1)  # near 0, 1 - u has lost the digits of u
    series = reduce(lambda total, term: total * x + term, _LOG2_SERIES)
    return -(series * x + exponent.astype(jnp.float32))


def token_noise(keys: Words, ids: Array) -> Array:
    """E(token) / log(2) for all of a row's ids, in whatever shape they have."""
    k0, k1, k2, k3 = keys
    token, group = ids.astype(jnp.uint32), lax.iota(jnp.uint32, -(-ids.size // GROUP))
    floor, leader = (
        jnp.repeat(by_group, GROUP)[: ids.size].reshape(ids.shape)
        for by_group in (
            _exponential(_mix(2 * group, k2, k3)) / GROUP,
            _mix(2 * group + 1, k2, k3) >> 26,
        )
    )
    return floor + jnp.where(token % GROUP == leader, 0, _exponential(_mix(token, k0, k1)))
