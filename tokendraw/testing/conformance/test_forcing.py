from math import nan

import pytest
import torch

from ... import Status
from ..engine import Engine, grammar_mask
from ..setups import VOCAB

pytestmark = pytest.mark.tokendraw_capability("forcing", optional=True)


def test_a_forced_token_is_drawn_with_certainty_whatever_the_logits(subject):
    engine = Engine(subject)
    slots = engine.add_copies(top_k=1)
    engine.expect(slots, [9, nan], {130: 0}, forced_tokens=torch.tensor(130))


def test_minus_one_forces_nothing_and_any_other_bad_id_is_invalid(subject):
    engine = Engine(subject)
    forced = torch.tensor([-1, -2, VOCAB, 2**32 + 1])
    result = engine.sample([engine.add()] * 4, {5: 0}, forced_tokens=forced)
    assert result.tokens.tolist() == [5, 0, 0, 0]
    assert result.status.tolist() == [Status.OK] + [Status.INVALID] * 3


def test_a_forced_token_overrides_bans_the_grammar_and_the_thinking_budget(subject):
    engine = Engine(subject, needs=["constraints", "grammar"])
    thinking = {"thinking_start_ids": [1], "thinking_end_ids": [3], "thinking_budget": 0}
    slots = engine.add_copies([1], banned_token_ids=[2], **thinking)
    by_row = {"forced_tokens": torch.tensor(2), "grammar_mask": grammar_mask([0], VOCAB)}
    engine.expect(slots, [0] * 4, {2: 0}, **by_row)
