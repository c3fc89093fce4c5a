from math import inf, log, nan

import pytest
import torch

from .. import recipes
from ..engine import Engine, expect_close

pytestmark = pytest.mark.tokendraw_capability("logprobs", optional=True)

_SETUPS = {"raw": "serving", "temperature": "transformers", "processed": "everything"}
each_mode = pytest.mark.parametrize("mode", _SETUPS)


def _report(engine, logits, **request):
    result = engine.sample([engine.add(**request)], logits).check()
    return int(result.tokens), result.logprobs


@each_mode
def test_the_mode_names_the_distribution(subject, mode):
    due = {
        "raw": [-0.407606, -1.407606, -2.407606],
        "temperature": [-0.142932, -2.142932, -4.142932],
        "processed": [-0.126928, -2.126928, -inf],
    }[mode]
    request = {"temperature": 0.5, "top_k": 2, "logprobs": 3, "logprob_token_ids": [2, 0, 9]}
    token, logprobs = _report(Engine(subject, _SETUPS[mode]), [2, 1, 0], **request)
    expect_close(logprobs.chosen, [due[token]])
    expect_close(logprobs.top, [due + [-inf] * 5])
    expect_close(logprobs.named, [[due[2], due[0], -inf, -inf]])
    assert logprobs.top_ids.tolist() == [[0, 1, -1 if mode == "processed" else 2] + [-1] * 5]
    assert logprobs.rank.tolist() == [token + 1]


@each_mode
def test_only_raw_logprobs_leave_out_the_edits(subject, mode):
    engine = Engine(subject, _SETUPS[mode], needs=["bias"])
    token, logprobs = _report(engine, [log(3), 0], logit_bias={1: 50}, logprobs=1)
    raw = mode == "raw"
    assert (token, int(logprobs.rank), int(logprobs.top_ids[0, 0])) == (1, 1 + raw, 1 - raw)
    expect_close(logprobs.chosen, [log(0.25) if raw else 0])


def test_equal_logits_are_listed_and_ranked_by_id(subject):
    engine = Engine(subject, "serving")
    token, logprobs = _report(engine, [5, 5, 5, 1], temperature=0, logprobs=2)
    assert (token, int(logprobs.rank), logprobs.top_ids[0, :3].tolist()) == (0, 1, [0, 1, -1])
    token, logprobs = _report(engine, torch.zeros(engine.config.vocab_size), logprobs=8)
    assert (int(logprobs.rank), logprobs.top_ids[0].tolist()) == (token + 1, list(range(8)))


@pytest.mark.parametrize("mode", ["temperature", "processed"])
def test_a_greedy_draw_is_certain_once_temperature_is_applied(subject, mode):
    token, logprobs = _report(Engine(subject, _SETUPS[mode]), [1, 5, 5], temperature=0, logprobs=2)
    assert (token, logprobs.top_ids[0, :2].tolist()) == (1, [1, -1])
    expect_close(logprobs.chosen, [0])


def test_infinite_logits_share_all_the_probability(subject):
    _, logprobs = _report(Engine(subject, "serving"), [0, inf, inf], logprobs=3)
    assert logprobs.top_ids[0, :3].tolist() == [1, 2, -1]
    expect_close(logprobs.top[0, :3], [log(0.5), log(0.5), -inf])


def test_padding_columns_have_no_share(subject):
    engine = Engine(subject, "serving")
    logits = torch.cat([engine.row([0, 0]), torch.tensor([1e4, nan])])
    expect_close(_report(engine, logits, logprobs=0)[1].chosen, [log(0.5)])


def test_a_row_that_failed_is_padding_or_did_not_ask_is_blank(subject):
    engine = Engine(subject)
    slots = [engine.add(logprobs=2, logprob_token_ids=[0]), -1, engine.add()]
    logits = torch.stack([engine.row([0, nan]), engine.row([0]), engine.row([0])])
    logprobs = engine.sample(slots, logits).logprobs
    assert logprobs.chosen.isnan().all() and not logprobs.rank.any()
    assert (logprobs.top_ids == -1).all()
    assert (logprobs.top == -inf).all() and (logprobs.named == -inf).all()


def test_the_list_of_likeliest_tokens_may_be_long(subject):
    most = subject.size(2048, emulated=70)
    engine = Engine(subject, "serving", max_logprobs=most, max_requests=1)
    logits = recipes.model_like(1, engine.config.vocab_size)[0].to(subject.model_dtype)
    _, logprobs = _report(engine, logits, logprobs=most)
    top, ids = logits.double().log_softmax(0).sort(descending=True, stable=True)
    assert logprobs.top_ids[0].tolist() == ids[:most].tolist()
    expect_close(logprobs.top[0], top[:most])


@pytest.mark.tokendraw_capability("entropy", optional=True)
@pytest.mark.parametrize(("mode", "due"), [("temperature", 1.75), ("processed", 0.918296)])
def test_the_entropy_is_that_of_the_modes_distribution(subject, mode, due):
    logits = {0: 2 * log(4), 70: 2 * log(2), 71: 0, 202: 0}
    _, logprobs = _report(
        Engine(subject, _SETUPS[mode]), logits, temperature=2, top_k=2, logprobs=0
    )
    expect_close(logprobs.entropy, [due * log(2)])
