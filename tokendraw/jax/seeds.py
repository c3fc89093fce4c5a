"""Seeds of 64 bits, as pairs of 32-bit halves."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from tokendraw import SamplingParams

from .arguments import on_device


def split_seed(seed: Any) -> tuple[Any, Any]:
    """The low and high halves of a seed, or of each of several, modulo 2^64 and in uint32.

    Call it outside `jit`, which would cut a wider integer down to 32 bits.
    """
    if on_device(seed):
        seed = jnp.asarray(seed)
        if not jnp.issubdtype(seed.dtype, jnp.integer):
            hint = "for a key, give one of its `jax.random.bits`"
            raise ValueError(f"seed has dtype {seed.dtype}; give integers ({hint})")
        if seed.dtype.itemsize == 8:
            return seed.astype(jnp.uint32), (seed >> 32).astype(jnp.uint32)
        return seed.astype(jnp.uint32), -(seed < 0).astype(jnp.uint32)
    if not (isinstance(seed, np.ndarray) and seed.dtype.kind in "iu"):
        seed = np.vectorize(_checked, otypes=[np.uint64])(np.asarray(seed, object))
    wide = seed.astype(np.uint64)
    return np.asarray(wide.astype(np.uint32)), np.asarray((wide >> np.uint64(32)).astype(np.uint32))


def _checked(seed: Any) -> int:
    if (checked := SamplingParams(seed=seed).seed) is None:
        raise ValueError(
            "seed=None is not valid: a pure function has no generator to take one from"
        )
    return checked % 2**64


def halves(seed: Any, row_axes: int) -> tuple[Any, Any]:
    """Of `sample`'s seed: whole seeds, a tuple of halves, or halves along a further axis."""
    if isinstance(seed, tuple):
        if len(seed) != 2:
            raise ValueError(
                f"seed is a tuple of {len(seed)}, not (low, high); give a list for a seed a row"
            )
        return split_seed(seed[0])[0], split_seed(seed[1])[0]
    low, high = split_seed(seed)
    if low.shape[row_axes:] == (2,):
        return low[..., 0], low[..., 1]
    return low, high
