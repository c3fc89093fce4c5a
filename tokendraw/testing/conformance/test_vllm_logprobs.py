from math import inf, log

import pytest
import torch

from .. import recipes
from ..engine import Engine, expect_close
from ..judge import Judge

pytestmark = [
    pytest.mark.tokendraw_capability("vllm_logprobs", optional=True),
    pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logits"]),
]


def _engine(subject, mode):
    return Engine(subject, "serving", needs=["bias", "penalties"], logprobs_mode=f"vllm:{mode}")


def test_a_rank_counts_all_the_ties_in_the_distribution(subject, mode):
    engine = _engine(subject, mode)
    slots = [engine.add(temperature=0, logprobs=1), engine.add(top_k=2, logprobs=4)]
    ranks = engine.sample(slots, {3: 5, 9: 1, 70: 5, 200: 5}).check().logprobs.rank
    assert ranks.tolist() == [3, 3 if mode == "raw_logprobs" else 2]
    ranks = engine.sample(slots, torch.zeros(engine.config.vocab_size)).check().logprobs.rank
    assert ranks[0] == engine.config.vocab_size


def test_a_greedy_row_is_reported_whole_and_other_rows_by_the_mode(subject, mode):
    engine, request = _engine(subject, mode), {"top_k": 2, "logprobs": 3, "logit_bias": {1: -0.5}}
    slots = [engine.add(temperature=0, **request), engine.add(temperature=0.5, **request)]
    logits = [log(5), log(3), log(2)]
    top = engine.sample(slots, logits).check().logprobs.top[:, :3]
    if mode == "raw_logprobs":
        expect_close(top, [[log(0.5), log(0.3), log(0.2)]] * 2)
    else:
        expect_close(top, [[log(5), log(2), log(3) - 0.5], [2 * log(5), 2 * log(2), -inf]])


def test_mixed_rows_agree_with_the_reference(subject, mode):
    engine = _engine(subject, mode)
    filters = [{"temperature": 0}, {"temperature": 2}, {"top_p": 0.8}, {"top_k": 9, "min_p": 0.01}]
    edits = [{}, {"frequency_penalty": 0.5, "logit_bias": {7: 9}}]
    slots = [
        engine.add([0, 1], [2, 2], seed=seed, logprobs=5, logprob_token_ids=[7, 300], **settings)
        for seed, settings in enumerate(f | e for f in filters for e in edits)
    ]
    logits = recipes.model_like(len(slots), engine.config.vocab_size).round()  # with many ties
    logits[1, [5, 90]] = inf
    batch = engine.batch(slots)
    logits = engine.place(logits.to(subject.model_dtype), batch)
    assert not Judge(engine.config, logits, batch).faults(engine.sampler.sample(logits, batch))
