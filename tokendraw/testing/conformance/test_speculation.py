import random
from math import log, nan

import pytest
import torch

from ... import Status, Verifier, VerifyResult
from .. import recipes
from ..engine import Engine, expect_close, supports
from ..setups import VOCAB

pytestmark = pytest.mark.tokendraw_capability("speculation", optional=True)


def _certain(engine, tokens):
    return torch.stack([engine.row({token: 0}) for token in tokens])


def test_drafts_are_accepted_up_to_the_first_wrong_one_and_commit_advances_as_far(subject):
    engine = Engine(subject, "speculation")
    assert isinstance(engine.sampler, Verifier)
    slots = [engine.add([9]) for _ in range(3)]
    logits = _certain(engine, [1, 2, 3, 4, 5, 6, 7])
    result = engine.verify(slots, logits, [[1, 2], [0, 5], [7, 7]], draft_counts=[2, 2, 0])
    assert result.tokens.tolist() == [[1, 2, 3], [4, -1, -1], [7, -1, -1]]
    assert (result.counts.tolist(), result.status.tolist()) == ([3, 1, 1], [Status.OK] * 3)
    assert engine.batch(slots).steps.tolist() == [4, 2, 2]


def test_a_padded_or_invalid_draft_is_never_accepted(subject):
    engine = Engine(subject, "speculation")
    drafts, due = [[-1], [VOCAB], [2**32 + 1]], [0, VOCAB - 1, 1]
    logits = _certain(engine, due).repeat_interleave(2, 0)
    result = engine.verify([engine.add() for _ in due], logits, drafts)
    assert result.tokens.tolist() == [[token, -1] for token in due]


def test_a_padding_request_gets_nothing(subject):
    result = Engine(subject, "speculation").verify([-1], [0], [[0]])
    assert result.tokens.tolist() == [[-1, -1]]
    assert (result.counts.tolist(), result.status.tolist()) == ([0], [Status.OK])


def test_a_failed_row_counts_only_if_it_is_reached(subject):
    engine = Engine(subject, "speculation")
    slots, logits = [engine.add(), engine.add()], torch.stack([engine.row([0]), engine.row([nan])])
    result = engine.verify(slots, logits.repeat(2, 1), [[0], [5]])
    assert result.tokens.tolist() == [[0, -1], [0, -1]]
    assert result.status.tolist() == [Status.NAN, Status.OK]
    assert engine.batch(slots).steps.tolist() == [1, 1]


def test_out_is_filled_and_an_uncommitted_verification_leaves_no_trace(subject):
    engine = Engine(subject, "speculation")
    slot = engine.add()
    batch = engine.batch([slot], drafts=torch.tensor([[4]]))
    out = VerifyResult.empty(batch, engine.config)
    assert engine.sampler.verify(engine.place({4: 0}, batch), batch, out=out) is out
    assert out.tokens.tolist() == [[4, 4]]
    engine.table.commit(batch, out, torch.tensor([False], device=subject.device))
    assert engine.batch([slot]).steps.tolist() == [0]


def test_penalties_see_the_drafts_before_each_position_and_only_accepted_ones_stay(subject):
    engine = Engine(subject, needs=["penalties"])
    slot = engine.add(temperature=0, frequency_penalty=1)
    logits = {0: 0.5, 64: 0.25, 202: 0}
    assert engine.verify([slot], logits, [[0, 64, 0]]).tokens.tolist() == [[0, 64, 202, -1]]
    assert engine.advance([slot], logits) == [0]


def test_drafts_push_older_tokens_out_of_a_window(subject):
    engine = Engine(subject, needs=["penalties"])
    slot = engine.add([0], [1], temperature=0, repetition_penalty=9, penalty_window=2)
    assert engine.verify([slot], [4, 3, 2, 1], [[2, 0, 1]]).tokens.tolist() == [[2, 0, 1, 2]]


def test_bans_see_the_drafts_before_each_position(subject):
    engine = Engine(subject, needs=["constraints"])
    bans = {"banned_sequences": [[1, 1]], "min_tokens": 2, "stop_token_ids": [0]}
    slot = engine.add(temperature=0, **bans)
    assert engine.verify([slot], [4, 3, 2], [[1, 2]]).tokens.tolist() == [[1, 2, 0]]


def test_logprobs_and_masks_cover_the_committed_tokens(subject):
    engine = Engine(subject, needs=["logprobs", "masks"])
    logits = torch.stack([engine.row({3: 0}), engine.row({5: 0, 6: 0, 7: -1})])
    result = engine.verify([engine.add(top_k=2, logprobs=0)], logits, [[3]])
    assert supports(result.rows.masks) == [[3], [5, 6]]
    expect_close(result.rows.logprobs.chosen, [0, log(0.5)])


def _model(histories, salt=0):
    """Logits that depend on the last token, and lead to repeats."""
    logits = torch.cat([recipes.flat(1, VOCAB, history[-1] + salt) for history in histories])
    return 3 * logits + 7 * (torch.arange(VOCAB) % 50 == 1)


def _request(engine):
    request = {"prompt": [1, 51], "seed": 77, "temperature": 1.1, "top_p": 0.95}
    if engine.has("penalties"):
        request |= {"frequency_penalty": 0.3, "repetition_penalty": 1.1, "penalty_window": 5}
    if engine.has("constraints"):
        request["no_repeat_ngram_size"] = 4
    return request | ({"dry_multiplier": 0.5} if engine.has("dry") else {})


@pytest.mark.parametrize("setup", ["everything", "marked"])
def test_a_seed_gives_the_same_text_with_speculation_on_or_off_whatever_the_draft(subject, setup):
    engine, length, dice = Engine(subject, setup), subject.size(32, emulated=3), random.Random(1)
    slot, text = engine.add(**_request(engine)), [51]
    for _ in range(length):
        text += engine.advance([slot], _model([text]))
    for quality in subject.size([0.0, 0.7, 1.0], emulated=[0.7]):
        slot, speculated = engine.add(**_request(engine)), [51]
        while len(speculated) < len(text):
            ahead = (text[len(speculated) :] + [1] * 3)[: subject.size(3, emulated=2)]
            drafts = [token if dice.random() < quality else dice.choice(text) for token in ahead]
            logits = _model([speculated + drafts[:depth] for depth in range(len(drafts) + 1)])
            result = engine.verify([slot], logits, [drafts]).check()
            speculated += result.tokens[0, : result.counts[0]].tolist()
        assert speculated[: len(text)] == text


@pytest.mark.parametrize("setup", ["everything", "marked"])
def test_a_drafter_that_samples_ahead_from_the_targets_logits_is_always_right(subject, setup):
    engine, width = Engine(subject, setup), subject.size(3, emulated=1)
    slot, text = engine.add(**_request(engine)), [51]
    for _ in range(subject.size(6, emulated=1)):
        drafts, rows = torch.full((1, width), -1), [_model([text])]
        for ahead in range(width):
            drafts[0, ahead] = int(
                engine.sample([slot], rows[-1], drafts=drafts, ahead=ahead).tokens
            )
            rows.append(_model([drafts[0, : ahead + 1].tolist()]))
        result = engine.verify([slot], torch.cat(rows), drafts)
        assert result.counts.tolist() == [width + 1]
        text += result.tokens[0].tolist()
