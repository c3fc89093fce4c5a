"""Bias, penalties and the grammar, for one row. Each step rounds to float32."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from .floats import key_of, reciprocal, rounded


def edit(logits: Array, given: Mapping[str, Array]) -> Array:
    """`given` has `sample`'s arguments by name. A ban is -inf, whatever the logit held."""
    if "logit_bias" in given:
        bias = given["logit_bias"]
        logits = jnp.where(bias == -jnp.inf, bias, logits.astype(jnp.float32) + bias)
    if "output_counts" in given or "prompt_counts" in given:
        logits = _penalise(logits.astype(jnp.float32), given)
    if "grammar_mask" in given:
        bit = lax.iota(jnp.int32, len(logits)) & 31
        words = jnp.repeat(given["grammar_mask"], 32)[: len(logits)]
        logits = jnp.where(words >> bit & 1 == 1, logits, -jnp.inf)
    return logits


def _penalise(logits: Array, given: Mapping[str, Array]) -> Array:
    counts = jnp.asarray(given.get("output_counts", 0), jnp.float32)
    seen = (counts > 0) | (jnp.asarray(given.get("prompt_counts", 0), jnp.float32) > 0)
    repetition = given["repetition_penalty"]
    factor = jnp.where(key_of(logits) > 0, reciprocal(repetition), repetition)
    logits = jnp.where(seen, rounded(logits * factor), logits)
    logits -= rounded(given["frequency_penalty"] * counts)
    return logits - jnp.where(counts > 0, given["presence_penalty"], 0)
