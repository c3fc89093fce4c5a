import pytest
import torch

from .. import oracle, recipes
from ..recipes import MEDIUM, SMALL, row

pytestmark = pytest.mark.tokendraw_capability("temperature")


def test_temperature_zero_takes_the_highest_logit(subject):
    logits = recipes.flat(subject.size(64, emulated=3), SMALL)
    subject.expect(logits, logits.argmax(1).tolist(), temperature=0.0)


def test_greedy_takes_the_lowest_id_among_equal_logits(subject):
    ties = [(5, 6, 63), (63, 64), (4098, 1000, 129), range(MEDIUM)]
    logits = torch.stack([row(dict.fromkeys(ids, 1.5), MEDIUM) for ids in ties])
    subject.expect(logits, [5, 63, 129, 0], temperature=0.0)


def test_negative_zero_equals_zero(subject):
    subject.expect(torch.stack([row([-0.0, 0.0]), row([0.0, -0.0])]), 0, temperature=0.0)
    subject.expect_support(row([-0.0, 0.0, 0.0]), {0, 1}, top_k=2)


def test_greedy_ignores_the_filters(subject):
    subject.expect(row([1, 2, 2]), 1, temperature=0.0, top_k=2, top_p=[0.0, 0.9], min_p=[1.0, 0.1])


def test_the_order_tells_adjacent_floats_apart(subject):
    logits = row([1.0, 1 + 2**-23, 1 - 2**-24])
    subject.expect(logits, 1, temperature=[0.0, 1e-30])
    subject.expect_support(logits, {0, 1}, top_k=2)


def test_a_tiny_temperature_never_overflows(subject):
    temperatures = [1e-45, 1e-40, 1.2e-38, 1e-8]
    subject.expect(row([10, 11, 9]), 1, temperature=temperatures)
    subject.expect(row([-3e38, 1e38, 3e38]), 2, temperature=[1e-45, 1e-8], top_p=0.9)


@pytest.mark.parametrize("temperature", [1e-8, 1e-40, 1e-45])
def test_a_tiny_temperature_draws_among_the_tied_maxima(subject, temperature):
    subject.expect_support(row([20, 20, 0]), {0, 1}, temperature=temperature)


def test_a_huge_temperature_flattens_the_scores_but_not_the_order(subject):
    logits = row([1, 3, -50, 2])
    subject.expect_support(logits, {0, 1, 2, 3}, temperature=3.4e38)
    subject.expect_support(logits, {1, 3}, temperature=3.4e38, top_k=2)
    subject.expect_support(logits, {1, 3}, temperature=3.4e38, top_p=0.5)


def test_logits_at_the_ends_of_float32_do_not_overflow(subject):
    logits = row([-3e38, 3e38, 3e38])
    subject.expect_support(logits, {1, 2})
    subject.expect_support(row([-3e38, -3e38]), {0, 1}, temperature=0.5)
    # The logits differ by more than float32 holds, and yet the levels are -2 and 0.
    subject.expect_support(logits, {0, 1, 2}, temperature=3e38)
    subject.expect_support(logits, {0, 1, 2}, temperature=3e38, min_p=0.1)
    subject.expect_support(logits, {0, 1, 2}, temperature=3e38, top_p=0.97)


def test_a_large_common_offset_costs_no_precision(subject):
    logits = row([2.0**24, 2.0**24 - 1, 2.0**24 - 2])
    seeds = range(subject.size(200, emulated=4))
    due = [
        int(oracle.scores(oracle.levels(logits.numpy()[:3], 0.7), seed).argmax()) for seed in seeds
    ]
    subject.expect(logits, due, temperature=0.7, seed=seeds)


def test_a_temperature_that_float32_rounds_to_zero_is_greedy(subject):
    subject.expect(row([2, 2, 2]), 0, temperature=1e-50, seed=range(subject.size(16, emulated=3)))
