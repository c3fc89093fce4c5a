import math

import pytest

from ..extremes import LOWEST_FLOOR
from ..recipes import MEDIUM, row

pytestmark = pytest.mark.tokendraw_capability("min-p")


def test_min_p_is_relative_to_the_likeliest_token(subject):
    edge = 7 + math.log(0.1)
    logits = row({3: edge - 1e-3, 70: 7, 71: 7, 72: 6.5, 4098: edge + 1e-3}, MEDIUM)
    subject.expect_support(logits, {70, 71, 72, 4098}, min_p=0.1)


def test_min_p_follows_temperature(subject):
    subject.expect_support(row([2, 1, 0]), {0}, temperature=0.5, min_p=0.3)
    subject.expect_support(row([2, 1, 0]), {0, 1, 2}, temperature=2.0, min_p=0.3)


def test_min_p_of_one_keeps_all_the_tied_maxima(subject):
    subject.expect_support(row([4.99, 5, 5, 5]), {1, 2, 3}, min_p=1.0)


def test_min_p_is_off_only_at_zero(subject):
    seed, token = LOWEST_FLOOR
    logits = row({0: 0, token: -20}, MEDIUM)  # a ratio of 2e-9
    subject.expect(logits, [token, token, token, 0], min_p=[0.0, 1e-45, 1e-9, 1e-8], seed=seed)


def test_the_tighter_of_min_p_and_top_k_decides(subject):
    subject.expect_support(row([3, 2, 1, 0]), {0, 1}, min_p=0.3, top_k=3)
    subject.expect_support(row([3, 2, 1, 0]), {0, 1}, min_p=0.1, top_k=2)
