from math import inf, nan

import pytest
import torch

from ... import SamplingError, Status, sample
from .. import oracle, recipes
from ..extremes import LOWEST_FLOOR
from ..recipes import MEDIUM, SMALL, row

pytestmark = pytest.mark.tokendraw_capability("non-finite rows")

_EACH_PATH = {
    "temperature": [0.0, 1.0, 1.0, 1.0, 1.0],
    "top_k": [0, 0, 3, 0, 0],
    "top_p": [1.0, 1.0, 1.0, 0.9, 1.0],
    "min_p": [0.0, 0.0, 0.0, 0.0, 0.1],
}


def test_minus_infinity_is_never_drawn(subject):
    subject.expect(row({3: -7}, 65), 3, **_EACH_PATH)
    subject.expect(row({64: -3e38}, 65), 64, temperature=[1.0, 3e38], top_k=[0, 5])
    seed, _ = LOWEST_FLOOR
    subject.expect(row({MEDIUM - 1: -1e4}, MEDIUM), MEDIUM - 1, seed=seed)


def test_plus_infinity_is_read_as_zero_and_the_rest_as_minus_infinity(subject):
    logits = row([0, inf, inf])
    seeds = range(subject.size(64, emulated=4))
    due = [int(oracle.scores(oracle.levels([-inf, 0, 0]), seed).argmax()) for seed in seeds]
    subject.expect(logits, due, seed=seeds)
    subject.expect(logits, 1, temperature=0.0)
    subject.expect_support(row([3e38, inf, inf]), {1, 2}, temperature=3e38)


def test_filters_apply_among_infinite_logits(subject):
    logits = row({0: 9, 5: inf, 70: inf, 900: inf, 4098: inf}, MEDIUM)
    subject.expect_support(logits, {5, 70, 900}, top_k=3)
    subject.expect_support(logits, {5, 70}, top_p=0.5)
    subject.expect_support(logits, {5, 70, 900, 4098}, min_p=0.5)


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"top_p": 0.9}], ids="+".join)
def test_a_nan_fails_its_own_row_and_no_other(subject, settings):
    logits = recipes.flat(3, SMALL)
    first, _, last = subject.tokens(logits, **settings)
    logits[1, 20] = nan
    subject.expect(logits, [first, 0, last], [Status.OK, Status.NAN, Status.OK], **settings)


def test_a_nan_is_found_wherever_it_is(subject):
    logits = recipes.model_like(5, MEDIUM)
    logits[0, -1], logits[1, 0], logits[2, 2049], logits[3, 64] = nan, nan, -nan, nan
    logits[3, 65] = inf
    logits[4] = row({77: nan}, MEDIUM)
    subject.expect(logits, 0, Status.NAN, **_EACH_PATH)
    subject.expect(torch.full((SMALL,), nan), 0, Status.NAN, top_k=5, top_p=0.5)


def test_a_row_with_no_token_left_is_empty(subject):
    subject.expect(row([]), 0, Status.EMPTY, **_EACH_PATH)
    subject.expect(torch.stack([row([]), row({9: 0})]), [0, 9], [Status.EMPTY, Status.OK])


def test_checking_a_result_names_the_rows_that_failed(subject):
    logits = torch.stack([row([0]), row([nan]), row([])]).to(subject.device)
    with pytest.raises(SamplingError, match=r"row 1: NAN.*row 2: EMPTY"):
        sample(logits, backend=subject.name)
    result = sample(logits, backend=subject.name, check=False)
    assert result.status.tolist() == [Status.OK, Status.NAN, Status.EMPTY]
