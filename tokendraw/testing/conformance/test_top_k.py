import pytest
import torch

from .. import recipes
from ..recipes import MEDIUM, SMALL, row

pytestmark = pytest.mark.tokendraw_capability("top-k")


@pytest.mark.parametrize("k", [2, 50, 64, 65, 1025, MEDIUM - 1])
def test_top_k_keeps_exactly_the_first_k(subject, k):
    logits = recipes.flat(1, MEDIUM)[0]
    order = logits.argsort(descending=True, stable=True)
    subject.expect_support(logits, order[:k].tolist(), top_k=k)


def test_top_k_keeps_the_lower_ids_among_equal_logits(subject):
    subject.expect_support(row([2, 1, 1, 1]), {0, 1}, top_k=2)
    logits = torch.zeros(MEDIUM)
    logits[-1] = 1
    subject.expect_support(logits, {*range(9), MEDIUM - 1}, top_k=10)
    subject.expect_support(logits, {*range(1999), MEDIUM - 1}, top_k=2000)


def test_top_k_finds_tokens_that_crowd_into_one_group(subject):
    logits = -recipes.flat(1, MEDIUM)[0]
    logits[640:704] = torch.linspace(1, 2, 64)
    subject.expect_support(logits, range(664, 704), top_k=40)


def test_top_k_of_one_is_greedy(subject):
    subject.expect(row([1, 5, 5, 5]), 1, top_k=1, seed=range(subject.size(32, emulated=4)))


def test_top_k_is_off_at_zero_minus_one_and_the_vocabulary_size(subject):
    for k in (0, -1, SMALL, SMALL + 1, 2**31 - 1):
        subject.expect_support(torch.linspace(1, 0, SMALL), range(SMALL), top_k=k)
