from math import inf, nan

import pytest
import torch

from ..engine import Engine
from ..setups import VOCAB

pytestmark = pytest.mark.tokendraw_capability("bias", optional=True)


def test_bias_is_added_before_temperature(subject):
    Engine(subject).expect_effect(
        {0: 1, 63: 1, 64: -50, 202: 0},
        {0: 0, 63: 2, 64: 1, 202: 0},
        logit_bias={0: -1, 64: 50.5},
        temperature=0.5,
    )


def test_bias_comes_before_the_penalties(subject):
    request = {"logit_bias": {0: 3}, "prompt": [0], "repetition_penalty": 2}
    Engine(subject, needs=["penalties"]).expect_effect([-1, 0], [1, 0], **request)


def test_no_bias_brings_back_a_token_at_minus_infinity(subject):
    Engine(subject).expect_effect([0, 0], [0, 0], logit_bias={5: 3e38})


def test_every_token_may_have_a_bias(subject):
    bias = torch.linspace(-30, 3, VOCAB)
    Engine(subject).expect_effect([0] * VOCAB, bias, logit_bias=dict(enumerate(bias.tolist())))


def test_a_bias_is_not_rounded_to_the_dtype_of_the_logits(subject):
    engine = Engine(subject)
    logits = engine.row([256, 256]).to(subject.model_dtype)
    engine.expect_effect(logits, [0, 0.25], logit_bias={1: 0.25})


def test_a_bias_of_minus_infinity_is_a_ban_and_hides_a_nan_and_an_infinity(subject):
    engine, bans = Engine(subject), {0: -inf, "1": False}
    for logits in [9, 8, 1, 0], [nan, inf, 1, 0]:
        engine.expect_effect(logits, {2: 1, 3: 0}, logit_bias=bans)
        engine.expect_effect(logits, {2: 0}, logit_bias=bans, temperature=0)
        engine.expect_kept(logits, {2, 3}, logit_bias=bans, top_k=2)
