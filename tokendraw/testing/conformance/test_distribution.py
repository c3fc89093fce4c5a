"""Chi-square tests. Seeds are fixed, so a backend that passes once passes always."""

import numpy as np
import pytest
import torch
from scipy import stats

from .. import oracle, recipes
from ..recipes import MEDIUM, SMALL
from ..subject import MAX_ROWS

pytestmark = pytest.mark.tokendraw_capability("distribution")

_SIGNIFICANCE = 1e-4
_LEAST_EXPECTED = 5


def _draw(subject, logits, draws, vary="seed", **settings):
    tokens = []
    for start in range(0, draws, MAX_ROWS):
        turns = range(start, min(draws, start + MAX_ROWS))
        tokens += subject.tokens(logits, **{"seed": 2024, **settings, vary: turns})
    return np.array(tokens)


def _expect_fit(tokens, probabilities):
    """Rare tokens are pooled, from the rarest up, until each bin expects enough draws."""
    impossible = sorted(set(tokens[probabilities[tokens] == 0].tolist()))
    assert not impossible, f"drew tokens of probability 0: {impossible}"
    counts = np.bincount(tokens, minlength=len(probabilities))
    bins = [[0, 0.0]]
    for token in np.argsort(probabilities, kind="stable"):
        if bins[-1][1] >= _LEAST_EXPECTED:
            bins.append([0, 0.0])
        bins[-1][0] += counts[token]
        bins[-1][1] += probabilities[token] * len(tokens)
    observed, expected = np.array(bins).T
    p_value = stats.chisquare(observed, expected).pvalue
    assert p_value > _SIGNIFICANCE, f"counts {observed} are unlike the expected {expected.round(1)}"


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.7},
        {"top_k": 12},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"temperature": 0.8, "min_p": 0.01, "top_k": 20, "top_p": 0.95},
    ],
    ids="+".join,
)
def test_tokens_follow_the_filtered_distribution(subject, settings):
    logits = 5 * recipes.flat(1, SMALL)[0]
    tokens = _draw(
        subject, logits, subject.size(6_000, emulated=16, accelerator=30_000), **settings
    )
    _expect_fit(tokens, oracle.probabilities(logits.numpy(), **settings))


def test_rare_tokens_appear_at_their_rate(subject):
    logits = torch.linspace(0, -9, SMALL)  # the rarest has probability 2e-5
    tokens = _draw(subject, logits, subject.size(40_000, emulated=16, accelerator=300_000))
    _expect_fit(tokens, oracle.probabilities(logits.numpy()))


def test_a_long_tail_gets_its_share(subject):
    vocab_size = subject.size(MEDIUM, emulated=100, accelerator=50_257)
    logits = torch.full((vocab_size,), -float(np.log(vocab_size)))  # half the mass in all
    logits[70] = 0
    tokens = _draw(subject, logits, subject.size(512, emulated=16, accelerator=8_192))
    _expect_fit(tokens, oracle.probabilities(logits.numpy()))


@pytest.mark.parametrize("vary", ["seed", "step", "sample_index"])
def test_neighbouring_draws_are_independent(subject, vary):
    ways = subject.size(8, emulated=2)
    tokens = _draw(subject, recipes.row([0.0] * ways), subject.size(4_096, emulated=24), vary)
    _expect_fit(tokens[::2] * ways + tokens[1::2], np.full(ways**2, 1 / ways**2))
