"""float32 arithmetic that comes out the same whatever XLA fuses, approximates or flushes."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

INFINITE_KEY = 0x7F800000
NAN_KEY = 0x7FFFFFFF
_MANTISSA_BITS = 23


def key_of(value: ArrayLike) -> Array:
    """An int32 in the order of the floats, with -0.0 equal to 0.0 and NaN beyond an infinity.

    Comparing the floats would not do: most devices take a subnormal one for zero.
    """
    bits = lax.bitcast_convert_type(jnp.asarray(value, jnp.float32), jnp.int32)
    return jnp.where(bits < 0, -(2**31) - bits, bits)


def value_of(key: Array) -> Array:
    return lax.bitcast_convert_type(jnp.where(key < 0, -(2**31) - key, key), jnp.float32)


def rounded(product: Array) -> Array:
    """The same value, but one that the compiler cannot fuse into the addition that follows."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def reciprocal(value: Array) -> Array:
    """1 / value, correctly rounded, for 2^-126 <= value < 2^126. A GPU's own is approximate."""
    one = 2**_MANTISSA_BITS
    key = key_of(value)
    exponent, mantissa = key >> _MANTISSA_BITS, key & (one - 1) | one
    quotient = (2.0**47 / mantissa.astype(jnp.float32)).astype(jnp.int32)
    remainder = -quotient * mantissa  # 2^47 wraps round to 0, and the remainder is small
    quotient += (2 * remainder + mantissa) // (2 * mantissa)
    return value_of((252 - exponent << _MANTISSA_BITS) + quotient)
