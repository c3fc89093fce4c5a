from math import inf, nan

import pytest
import torch

from .. import oracle, recipes
from ..engine import Engine, supports
from ..setups import VOCAB

pytestmark = pytest.mark.tokendraw_capability("masks", optional=True)


def test_a_mask_has_a_count_ascending_ids_and_little_endian_bits(subject):
    engine = Engine(subject)
    masks = engine.sample([engine.add(top_k=3)], {202: 3, 9: 2, 0: 1, 1: 0}).masks
    assert (masks.counts.tolist(), masks.token_ids.tolist()) == ([3], [[0, 9, 202] + [-1] * 7])
    assert masks.packed.tolist() == [[0b1, 0b10] + [0] * 23 + [0b100]]


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 10}, {"top_k": 11}, {"top_p": 0.93}, {"min_p": 0.02, "temperature": 1.3}],
    ids=str,
)
def test_a_mask_is_the_support_and_holds_the_token(subject, settings):
    engine, logits = Engine(subject), recipes.tied(1, VOCAB, salt=3)[0]
    result = engine.sample([engine.add(**settings)], logits)
    due = oracle.probabilities(logits.numpy(), **settings).nonzero()[0].tolist()
    assert supports(result.masks) == [due]
    assert int(result.tokens) in due


def test_a_greedy_row_keeps_one_token_and_an_infinite_row_its_infinities(subject):
    engine = Engine(subject)
    result = engine.sample([engine.add(temperature=0), engine.add()], [0, inf, inf])
    assert supports(result.masks) == [[1], [1, 2]]


def test_a_row_that_failed_or_is_padding_keeps_nothing(subject):
    engine = Engine(subject)
    slot = engine.add()
    logits = torch.stack([engine.row([0, nan]), engine.row([]), engine.row([0])])
    assert supports(engine.sample([slot, slot, -1], logits).masks) == [[], [], []]
