import numpy as np
import pytest
import torch

from .. import oracle, recipes
from ..extremes import LOWEST_FLOOR
from ..recipes import MEDIUM, row

pytestmark = pytest.mark.tokendraw_capability("top-p")


def test_top_p_keeps_the_token_that_crosses_the_limit(subject):
    logits = row(np.log([0.2, 0.5, 0.3]).tolist())
    subject.expect_support(logits, {1, 2}, top_p=0.51)
    subject.expect_support(logits, {1}, top_p=0.49)


def test_top_p_drops_a_token_whose_mass_ahead_equals_the_limit(subject):
    subject.expect_support(row([0.0] * 10), range(8), top_p=0.8)
    subject.expect_support(row([3.0] * 4), range(2), top_p=0.5)


def test_top_p_keeps_the_lower_ids_among_equal_logits(subject):
    subject.expect_support(torch.zeros(MEDIUM), range(1000), top_p=999.5 / MEDIUM)


def test_top_p_of_zero_is_greedy(subject):
    seeds = range(subject.size(32, emulated=2))
    for top_p in (0.0, 1e-45):
        subject.expect(row([1, 5, 5, 5]), 1, top_p=top_p, seed=seeds)


def test_top_p_of_one_is_off(subject):
    # The mass ahead of the last token rounds to 1.
    seed, token = LOWEST_FLOOR
    subject.expect(row({0: 0, token: -20}, MEDIUM), token, top_p=1.0, seed=seed)


@pytest.mark.parametrize("kept", [30, 300, 1500])
def test_top_p_sums_the_mass_in_float32_or_wider(subject, kept):
    logits = (2 * recipes.flat(1, MEDIUM)[0]).to(subject.model_dtype)
    probabilities = oracle.probabilities(logits.float().numpy())
    order = np.argsort(-probabilities, kind="stable")[:kept]
    top_p = probabilities[order].sum() - probabilities[order[-1]] / 2
    subject.expect_support(logits, order.tolist(), top_p=top_p)


def test_top_p_follows_temperature(subject):
    subject.expect_support(row([2, 1, 0]), {0}, temperature=0.5, top_p=0.8)
    subject.expect_support(row([2, 1, 0]), {0, 1, 2}, temperature=4.0, top_p=0.8)


def test_top_p_renormalises_what_top_k_leaves(subject):
    subject.expect_support(row([0.0] * 20), range(3), top_k=4, top_p=0.6)


def test_top_p_renormalises_what_min_p_leaves(subject):
    subject.expect_support(row([0.0] * 4 + [-1.0] * 40), range(3), min_p=0.5, top_p=0.6)
