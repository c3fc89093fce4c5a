"""Inputs that the tests share, so that they share XLA's programs too. It loads no torch."""

import jax
import numpy as np

ROWS, COLUMNS, VOCAB = 16, 8448, 8400  # long enough to be reduced in blocks


def logits(dtype=jax.numpy.bfloat16):
    dice = np.random.default_rng(0)
    values = -np.log(dice.random((ROWS, COLUMNS))) * dice.uniform(0.5, 2, (ROWS, 1))
    values[:, VOCAB:] = np.nan
    return values.astype(dtype)


def settings():
    def cycle(*values):
        return np.resize(values, ROWS).astype(np.int32 if type(values[0]) is int else np.float32)

    return {
        "temperature": cycle(0.7, 1.0, 1.5, 0.9, 1.2, 2.0, 0.0),
        "top_k": cycle(0, 50, 3, 2000, -1),
        "top_p": cycle(0.9, 0.5, 1.0, 0.95),
        "min_p": cycle(0.0, 0.0, 0.001),
        "seed": cycle(*range(-5, 11)),
        "step": cycle(24),
    }


def history():
    """The prompt's and the output's ids. Half of them are likely, so that penalties matter."""
    likely = np.argsort(-logits(np.float32)[:, :VOCAB])[:, :12]
    others = np.random.default_rng(1).integers(VOCAB, size=(ROWS, 6))
    return np.hstack([likely[:, ::2], others]), np.hstack([likely[:, :6], likely[:, 3:9]])


def features():
    dice = np.random.default_rng(2)
    prompt, output = (
        np.stack([np.bincount(ids, minlength=COLUMNS) for ids in part]) for part in history()
    )
    return {
        "repetition_penalty": np.full(ROWS, 1.3, np.float32),
        "frequency_penalty": np.full(ROWS, 0.3, np.float32),
        "presence_penalty": np.full(ROWS, -0.1, np.float32),
        "prompt_counts": prompt > 0,
        "output_counts": output.astype(np.int16),
        "logit_bias": np.where(dice.random((ROWS, COLUMNS)) < 0.01, 1.7, 0).astype(np.float32),
        "grammar_mask": dice.integers(-(2**31), 2**31, (ROWS, COLUMNS // 32), np.int32),
        "logprobs": np.resize(np.int32([5, 0, 20]), ROWS),
        "logprob_token_ids": history()[1][:, :3].astype(np.int32),
    }


def assert_same_bits(found, due):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(due), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
