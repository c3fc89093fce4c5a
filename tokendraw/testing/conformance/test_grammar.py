from math import inf, nan

import pytest
import torch

from ... import Status
from ..engine import Engine, grammar_mask
from ..setups import VOCAB

pytestmark = pytest.mark.tokendraw_capability("grammar", optional=True)


def test_token_t_is_bit_t_mod_32_of_word_t_div_32(subject):
    engine = Engine(subject)
    words = torch.tensor([1 - 2**31, 2, 0, 0, 0, 0, -(2**10)], dtype=torch.int32)
    due = {0: 0, 31: 0, 33: 0, 202: 0}  # the last word's other bits lie past the vocabulary
    engine.expect(engine.add_copies(), [0] * VOCAB, due, grammar_mask=words)


def test_a_grammar_mask_goes_by_row_and_may_be_wider_than_the_vocabulary(subject):
    engine = Engine(subject)
    first, second = engine.add(), engine.add(top_p=0.5)
    masks = torch.stack([grammar_mask(ids, VOCAB + 100) for ids in ([70, 250], [9], [VOCAB])])
    result = engine.sample([second, first, first], [0] * VOCAB, grammar_mask=masks)
    assert result.tokens.tolist() == [70, 9, 0]
    assert result.status.tolist() == [Status.OK, Status.OK, Status.EMPTY]


def test_filters_see_only_what_the_grammar_allows(subject):
    engine = Engine(subject)
    slots, mask = engine.add_copies(top_k=2), grammar_mask([2, 3, 4], VOCAB)
    engine.expect(slots, [nan, 9, 1, 0, -1], {2: 1, 3: 0}, grammar_mask=mask)


@pytest.mark.parametrize(
    ("allowed", "settings", "due"),
    [
        ([5], {}, 5),
        ([5, VOCAB, 255], {}, 5),  # bits past the vocabulary allow nothing
        ([5, 202], {}, 202),
        ([5, 202], {"banned_token_ids": [202]}, 5),
        ([5, 202], {"no_repeat_ngram_size": 1}, 5),
        ([5, 202], {"logit_bias": {202: -inf}}, 5),
        ([5], {"banned_token_ids": [5]}, None),
        (range(VOCAB), {"allowed_token_ids": [5]}, None),  # a row with no grammar
    ],
)
def test_a_grammar_that_leaves_only_stop_ids_wins_over_min_tokens(subject, allowed, settings, due):
    engine = Engine(subject, needs=["constraints", "bias"])
    slot = engine.add([202], temperature=0, min_tokens=9, stop_token_ids=[5, 6], **settings)
    result = engine.sample([slot], [0] * VOCAB, grammar_mask=grammar_mask(allowed, 256)[None])
    assert result.status.tolist() == [Status.EMPTY if due is None else Status.OK]
    assert result.tokens.tolist() == [due or 0]
