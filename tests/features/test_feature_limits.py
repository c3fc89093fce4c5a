"""The largest sizes work, anything past them is refused at once, and counts stay narrow."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SampleResult, SamplingParams
from tokendraw.interface import admission, commit, state_layout
from tokendraw.requests import records


def test_a_history_of_a_million_tokens_and_a_bias_on_every_token():
    vocab_size = 151_936
    output = np.arange(2**20) % (vocab_size - 1)  # each token but the last, six or seven times
    bias = dict.fromkeys(range(vocab_size), 5.0) | {vocab_size - 1: 0.0}
    settings = {"temperature": 0, "logit_bias": bias, "output_ids": output}
    logits = torch.zeros(1, vocab_size)
    assert int(tokendraw.sample(logits, frequency_penalty=1, **settings).tokens) == vocab_size - 1


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("vocab_size", 2**20),
        ("max_requests", 2**20),
        ("max_rows", 2**20),
        ("max_history", 2**22),
        ("max_banned_sequences", 2**14),
        ("max_logprobs", 2048),
        ("max_logprob_token_ids", 2048),
        ("max_drafts", 64),
    ],
)
def test_a_config_past_a_limit_is_refused(name, most):
    SamplerConfig(**{"vocab_size": 8, name: most})
    with pytest.raises(ValueError, match=f"{name}={most + 1} .* to {most}"):
        SamplerConfig(**{"vocab_size": 8, name: most + 1})


@pytest.mark.parametrize(
    ("settings", "prompt", "message"),
    [
        ({"presence_penalty": 1}, [0] * 5, "max_history=4"),
        ({}, [-2], r"prompt_ids\[0\]=-2"),
        ({"logit_bias": {8: 1}}, [], "logit_bias holds 8"),
        ({"banned_sequences": [[1, 8]]}, [], "banned_sequences holds 8"),
        ({"banned_sequences": [[1, 2], [2, 3]]}, [], "max_banned_sequences=1"),
        ({"banned_sequences": [[1] * 33]}, [], "at most 32"),
        ({"logprobs": 21}, [], "max_logprobs=20"),
        ({"dry_multiplier": 1}, [], "dry_multiplier needs the feature 'dry'"),
        ({"watermark": True}, [], "needs the feature 'watermark'"),
    ],
)
def test_a_request_that_does_not_fit_is_refused_and_takes_no_slot(settings, prompt, message):
    features = ["penalties", "bias", "constraints", "logprobs"]
    config = SamplerConfig(vocab_size=8, features=features, max_history=4, max_banned_sequences=1)
    table = RequestTable(config, "cpu")
    with pytest.raises(ValueError, match=message):
        table.add(SamplingParams(**settings), prompt)
    assert len(table) == 0


def test_counts_of_two_bytes_stay_right_as_they_overflow_and_run_dry(monkeypatch):
    """The width shrinks to three bits here, or a count would take 16,384 commits to run dry."""
    for module in (admission, commit, records, state_layout):
        monkeypatch.setattr(module, "COUNT_MASK", 7, raising=False)
        monkeypatch.setattr(module, "SPILL", 4, raising=False)
    config = SamplerConfig(vocab_size=3, max_requests=2, max_history=200, features=["penalties"])
    table = RequestTable(config, "cpu", backend="portable")
    history, dice = [2, 1, 2] + [0] * 9, random.Random(0)
    windows = [0, 20]
    params = [SamplingParams(frequency_penalty=1, penalty_window=window) for window in windows]
    batch = table.batch([table.add(each, history[:3], history[3:]) for each in params])
    state = batch.state
    assert state.counts.element_size() == 2
    for token in [token for _ in range(8) for token in [dice.randrange(3)] * dice.randint(9, 20)]:
        status = torch.zeros(2, dtype=torch.int32)
        table.commit(batch, SampleResult(tokens=torch.tensor([token] * 2), status=status))
        history.append(token)
        for slot, window in enumerate(windows):
            start = max(0, len(history) - window) if window else 0
            totals = Counter(dict(enumerate((state.counts[slot, :3] & 7).tolist())))
            used = state.integers[slot, records.Integer.SPILLS]
            for spilled, amount in state.spills[slot, :used].tolist():
                totals[spilled] += amount
            assert totals == Counter(history[max(start, 3) :])
            assert (state.counts[slot, :3] < 0).tolist() == [
                t in history[start:3] for t in range(3)
            ]
    assert (state.spills[1, :used, 1] < 0).any()
