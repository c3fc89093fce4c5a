import numpy as np
import pytest

jax = pytest.importorskip("jax")

from tokendraw.jax.edits import edit  # noqa: E402
from tokendraw.jax.noise import _exponential  # noqa: E402
from tokendraw.jax.tallies import tally  # noqa: E402


def test_each_edit_rounds_as_float32_does():
    dice, size = np.random.default_rng(0), 100_000
    logits, bias, frequency, presence = dice.normal(0, 3, (4, size)).astype(np.float32)
    repetition = (10 ** dice.uniform(-30, 30, size)).astype(np.float32)
    repetition[::2], repetition[:3] = dice.uniform(0.5, 2, size // 2), [1, 2, 2 - 2**-23]
    counts = dice.integers(1, 9, size).astype(np.float32)
    due = (logits + bias) * np.where(logits + bias > 0, 1 / repetition, repetition)
    given = {
        "logit_bias": bias,
        "output_counts": counts,
        "repetition_penalty": repetition,
        "frequency_penalty": frequency,
        "presence_penalty": presence,
    }
    np.testing.assert_array_equal(jax.jit(edit)(logits, given), due - frequency * counts - presence)


def test_a_mass_is_precise_in_any_order_and_at_the_largest_vocabulary():
    mass = jax.jit(lambda weights: tally(blocks := weights.reshape(64, -1), blocks >= 0)[0].mass())
    dice = np.random.default_rng(0)
    weights = np.exp(-dice.gamma(9, 2, 2**20)).astype(np.float32)
    weights[0] = 1
    assert mass(weights) == mass(np.sort(weights)) == mass(dice.permutation(weights))
    for row in weights, np.ones_like(weights), np.full_like(weights, 1 - 2**-24):
        np.testing.assert_allclose(mass(row), row.sum(dtype=np.float64), rtol=2e-7)


def test_the_noise_is_precise_over_the_whole_range_of_hashes():
    ends = np.geomspace(1, 2**32 - 1, 100_000).astype(np.uint32) - 1
    words = np.concatenate([ends, ~ends, np.arange(0, 2**32, 2**15, np.uint32)])
    due = -np.log1p(-(words + 0.5) / 2**32) / np.log(2)
    np.testing.assert_allclose(jax.jit(_exponential)(words), due, rtol=5e-7)
