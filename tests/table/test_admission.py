"""Each backend's way to admit requests, against torch ops, in slots that are used again."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SampleResult, SamplingParams, Watermark
from tokendraw.interface.features import EXTENSIONS
from tokendraw.interface.state import Integer, Real, Uses
from tokendraw.requests import staging
from tokendraw.testing.traffic import Traffic

FEATURES = ["penalties", "bias", "constraints", "dry", "filters", "logprobs"]
FEATURES += EXTENSIONS
CONFIG = SamplerConfig(
    vocab_size=1100,
    max_requests=4,
    max_history=2500,
    features=FEATURES,
    watermark=Watermark(key=2**64 - 3, alpha=0.25),
)
ROUTES = [
    ("cpu", "cpu"),
    ("cpu", "cuda-emulated"),
    pytest.param(("cuda", "cuda"), marks=pytest.mark.cuda),
]


@pytest.fixture(params=ROUTES, ids=lambda route: route[1])
def twins(request):
    device, backend = request.param

    def make(config):
        try:
            ours = RequestTable(config, device, backend=backend)
        except tokendraw.BackendError as error:
            pytest.skip(str(error))
        return ours, RequestTable(config, "cpu", backend="reference")

    return make


def assert_same(tables, slots):
    """In all that a sampler may read of these slots."""
    ours, due = (table.batch(slots) for table in tables)
    for name, tensor in vars(due).items():
        if isinstance(tensor, torch.Tensor):
            assert torch.equal(getattr(ours, name).cpu(), tensor), name
    for name, tensor in vars(due.state).items() if due.state else ():
        if name == "spills" and tensor is not None:
            for slot in slots:
                used = int(due.state.integers[slot, Integer.SPILLS])
                assert torch.equal(ours.state.spills[slot, :used].cpu(), tensor[slot, :used])
        elif isinstance(tensor, torch.Tensor):
            assert torch.equal(getattr(ours.state, name)[slots].cpu(), tensor[slots]), name


@pytest.mark.parametrize("inbox", [staging.INBOX_WORDS, -2300], ids=["one message", "several"])
def test_every_setting_arrives_as_with_torch_ops(twins, inbox, monkeypatch):
    monkeypatch.setattr(staging, "INBOX_WORDS", inbox)
    tables, traffic, dice = twins(CONFIG), Traffic(CONFIG, seed=1), random.Random(0)
    slots = []
    for turn in range(5):
        for _ in range(CONFIG.max_requests - len(slots)):
            request = traffic.request() | {"seed": dice.getrandbits(64)}
            prompt, output = list(request.pop("prompt")), list(request.pop("output"))
            if turn == 2:  # more than a kernel's block of each
                prompt, output = ([dice.randrange(1100) for _ in range(1100)] for _ in range(2))
                request |= {"logit_bias": dict.fromkeys(range(1050), 1.0), "presence_penalty": 1}
            prompt[1:1] = [1100] * (turn % 2)
            slots += {table.add(SamplingParams(**request), prompt, output) for table in tables}
        assert_same(tables, slots)
        for table in tables:
            tokens = torch.arange(4, device=table.device) * 300
            status = torch.zeros(4, dtype=torch.int32, device=table.device)
            table.commit(table.batch(slots), SampleResult(tokens=tokens, status=status))
        for slot in [slots.pop(dice.randrange(len(slots))) for _ in range(3)]:
            for table in tables:
                table.remove(slot)


def test_plain_settings_arrive_without_a_state(twins):
    tables = twins(SamplerConfig(vocab_size=9, max_requests=2))
    params = SamplingParams(temperature=0.3, top_k=99, top_p=0.5, min_p=0.1, seed=-5)
    for table in tables:
        table.fork(table.add(params, [1, 2]), sample_index=7)
    assert_same(tables, [0, 1])


def test_counts_that_overflow_leave_their_neighbours_alone(twins):
    config = SamplerConfig(vocab_size=6, max_requests=1, max_history=2**17, features=["penalties"])
    tables, output = twins(config), np.repeat([2, 3, 5, 4], [66_000, 1, 33_000, 2])
    for table in tables:
        table.add(SamplingParams(frequency_penalty=1, seed=0), [2, 4], output)
    assert_same(tables, [0])
    state = tables[0].batch([0]).state
    assert (state.counts[0, :6] & 0x7FFF).tolist() == [0, 0, 2**14, 1, 2, 2**14]
    assert state.spills[0, :2].tolist() == [[2, 66_000 - 2**14], [5, 33_000 - 2**14]]


def test_each_setting_lands_in_its_own_column():
    reals = {"top_n_sigma": 3, "typical_p": 0.5, "epsilon_cutoff": 1 / 8, "eta_cutoff": 1 / 16}
    reals |= {"xtc_probability": 0.75, "xtc_threshold": 1 / 32}
    counts = {"penalty_window": 11, "dry_window": 12, "min_tokens": 13, "thinking_budget": 14}
    params = SamplingParams(
        **reals, **counts, repetition_penalty=64, frequency_penalty=5, presence_penalty=6,
        no_repeat_ngram_size=15, banned_sequences=[[1, 2], [3, 4]], logit_bias={1: 1},
        stop_token_ids=[1], thinking_start_ids=[1], thinking_end_ids=[2],
    )  # fmt: skip
    watermark = Watermark(key=17 << 32 | 16, max_history=18)
    table = RequestTable(replace(CONFIG, watermark=watermark), "cpu", backend="reference")
    state = table.batch([table.add(params, [0] * 19)]).state
    reals |= {"repetition": 64, "inverse_repetition": 1 / 64, "frequency": 5, "presence": 6}
    counts |= {"ngram_size": 15, "watermark_window": 18, "prompt_length": 19, "sequences": 2}
    counts |= {"key_a_low": 16, "key_a_high": 17, "key_b_low": 16, "key_b_high": 17, "raised": 1}
    counts["uses"] = Uses.HISTORY | Uses.PENALTIES | Uses.BIAS | Uses.THINKING | Uses.WATERMARK
    assert state.reals[0].tolist() == [reals.get(column.name.lower(), 0) for column in Real]
    assert state.integers[0].tolist() == [counts.get(column.name.lower(), 0) for column in Integer]


def test_a_request_is_admitted_as_it_was_when_it_was_added():
    table, prompt = RequestTable(CONFIG, "cpu"), np.array([5, 6], np.int32)
    params = SamplingParams(presence_penalty=1, logit_bias={1: 2.0})
    table.add(params, prompt)
    prompt[0], params.logit_bias[1] = 7, 3.0
    state = table.batch([0, table.add(params, prompt)]).state
    assert (state.history[:2, 0].tolist(), state.bias[:2, 1].tolist()) == ([5, 7], [2, 3])
    for token in (-1, 1100):
        params.logit_bias.clear()
        params.logit_bias[token] = 1.0
        with pytest.raises(ValueError, match="logit_bias"):
            table.add(params)


def test_a_request_gets_nothing_from_a_like_one_that_came_before():
    shared = {"min_tokens": 1, "stop_token_ids": [9], "seed": 0}
    table = RequestTable(replace(CONFIG, max_requests=8, features=[*FEATURES, "processors"]), "cpu")
    for own in (
        {},
        {"logit_bias": {1: -1}},
        {"logit_bias": {2: 1}, "temperature": 2, "top_k": 3},
        {"logit_bias": {3: False}},
        {"logit_bias": {4: False}},
        {"watermark": False},
        {"watermark": False, "logits_processor": max},
    ):
        fresh = RequestTable(table.config, "cpu")
        ours, due = (t.batch([t.add(SamplingParams(**shared, **own))]) for t in (table, fresh))
        assert ours.top_k[len(table) - 1] == due.top_k[0]
        for name in ("integers", "reals", "bias", "banned", "raised"):
            found = getattr(ours.state, name)[len(table) - 1]
            assert torch.equal(found, getattr(due.state, name)[0]), (own, name)
