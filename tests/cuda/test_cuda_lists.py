"""The routes that list their candidates need wider rows than most conformance tests have."""

import math
import random

import pytest
import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams
from tokendraw.interface.state import MAX_RAISED
from tokendraw.testing import recipes
from tokendraw.testing.judge import Judge

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
BACKEND, DEVICE = ("cuda", "cuda") if ON_GPU else ("cuda-emulated", "cpu")
VOCAB, SEEDS = (151_936, 24) if ON_GPU else (8_192, 1)
SMALL_K = {"top_k": 8, "top_p": 0.95, "temperature": 4.0, "logprobs": 5}


def expect_the_references_result(row, prompt=(), output=(), seeds=SEEDS, **settings):
    config = SamplerConfig(
        vocab_size=VOCAB,
        max_requests=64,
        dtypes=[torch.bfloat16],
        features=("penalties", "bias", "logprobs"),
        max_history=1024,
    )
    table = RequestTable(config, DEVICE, backend=BACKEND)
    params = [SamplingParams(seed=seed, **settings) for seed in range(seeds)]
    batch = table.batch([table.add(own, prompt, output) for own in params])
    logits = row.to(DEVICE, torch.bfloat16).repeat(seeds, 1)
    result = tokendraw.create_sampler(DEVICE, config, backend=BACKEND).sample(logits, batch)
    assert Judge(config, logits, batch).faults(result) == {}
    return result


@pytest.fixture(scope="module")
def row():
    return recipes.model_like(1, VOCAB)[0].bfloat16().float()


@pytest.fixture(scope="module")
def order(row):
    return row.argsort(descending=True, stable=True).tolist()


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("penalised", [3, 24, 400], ids=["a few", "one list", "every list"])
def test_penalties_that_sink_the_likeliest_tokens_bring_up_others(row, order, penalised, greedy):
    settings = SMALL_K | {"temperature": 0} if greedy else SMALL_K
    sunk = order[:penalised]
    result = expect_the_references_result(row, output=sunk, presence_penalty=50, **settings)
    assert (result.logprobs.rank > penalised).all()


@pytest.mark.parametrize("raised", [1, MAX_RAISED, MAX_RAISED + 1])
def test_a_bias_lifts_unlikely_tokens_into_top_k(row, order, raised):
    bias = dict.fromkeys(order[-raised:], 200.0)
    result = expect_the_references_result(row, logit_bias=bias, **SMALL_K)
    assert set(result.tokens.tolist()) <= set(bias)


def test_a_raised_token_that_was_likely_anyway_counts_once(row, order):
    bias = {order[1]: 30.0, order[2]: 29.0}
    settings = SMALL_K | {"top_k": 2, "top_p": 1, "temperature": 1e3}
    result = expect_the_references_result(row, seeds=6, logit_bias=bias, **settings)
    assert set(result.tokens.tolist()) == set(bias)


@pytest.mark.parametrize(
    "reward",
    [{"repetition_penalty": 1e-3}, {"frequency_penalty": -200}, {"presence_penalty": -200}],
)
def test_a_penalty_that_rewards_lifts_an_unlikely_token(row, order, reward):
    settings = SMALL_K | {"top_k": 1} | reward
    result = expect_the_references_result(row - row.max() - 1, output=order[-1:], **settings)
    assert set(result.tokens.tolist()) == {order[-1]}


def test_a_token_that_an_edit_takes_to_infinity_is_the_only_one_left():
    row = recipes.row({5: 3e38, 9: 3.3e38, 700: 3.3e38}, VOCAB)
    settings = SMALL_K | {"temperature": 1e38, "logit_bias": {5: 3e38}}
    assert set(expect_the_references_result(row, seeds=6, **settings).tokens.tolist()) == {5}


def test_a_row_that_edits_take_to_minus_infinity_is_empty():
    row = recipes.row({5: -3e38}, VOCAB)
    result = expect_the_references_result(row, logit_bias={5: -3e38}, **SMALL_K)
    assert set(result.status.tolist()) == {tokendraw.Status.EMPTY}


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_seeded_settings_with_edits_among_the_likeliest_tokens(recipe):
    dice = random.Random(recipe)
    for salt in range(12 if ON_GPU else 2):
        row = recipes.RECIPES[recipe](1, VOCAB, salt)[0]
        likely = row.topk(150).indices.tolist()
        expect_the_references_result(
            row,
            dice.sample(likely, 20),
            dice.choices(likely, k=dice.choice([5, 60])),
            temperature=dice.choice([0.5, 1.0, 3.0]),
            top_k=dice.choice([0, 2, 20, 50, 100]),
            top_p=dice.choice([1, 0.9, 0.3]),
            min_p=dice.choice([0, 0, 0.01]),
            repetition_penalty=1.2,
            frequency_penalty=0.4,
            logit_bias={token: dice.uniform(-5, 5) for token in dice.sample(likely, 8)},
            logprobs=dice.choice([None, 0, 20]),
            logprob_token_ids=dice.choice([(), (3, likely[0])]),
        )


@pytest.mark.parametrize("top_p", [1, 0.3])
def test_a_race_whose_likely_groups_share_a_lane(top_p):
    """One round opens only one of them, so the rest take further rounds."""
    ids = [token for start in range(0, 8_192, 64 * 32) for token in range(start, start + 20)]
    row = recipes.row({token: math.sin(token) for token in ids}, VOCAB)
    expect_the_references_result(row, seeds=max(SEEDS, 6), top_p=top_p)


@pytest.mark.parametrize("edits", [{}, {"logit_bias": {1: -1.0}}], ids=["plain", "edited"])
def test_top_k_among_more_ties_than_a_list_holds(edits):
    row = recipes.row(dict.fromkeys(range(0, 2_000, 2), 1.0) | {4_001: 1.5}, VOCAB)
    result = expect_the_references_result(row, top_k=3, top_p=0.99, seeds=6, **edits)
    assert set(result.tokens.tolist()) == {0, 2, 4_001}
