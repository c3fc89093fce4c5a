"""What a vendor's sampler reads by name is what the request said."""

import math
from dataclasses import replace

import pytest
import torch

from tokendraw import Batch, RequestTable, SamplerConfig, SampleResult, SamplingParams
from tokendraw.interface.params import DEFAULTS, SETTINGS
from tokendraw.interface.row_requests import RowRequests

FEATURES = ["penalties", "bias", "filters", "logprobs"]
CONFIG = SamplerConfig(
    vocab_size=5,
    max_requests=3,
    max_rows=9,
    max_history=8,
    max_logprob_token_ids=3,
    features=[*FEATURES, "speculation"],
)
NUMBERS = {
    "repetition_penalty": 1.5,
    "frequency_penalty": -2.0,
    "presence_penalty": 3.0,
    "top_n_sigma": 2.5,
    "typical_p": 0.75,
    "epsilon_cutoff": 0.125,
    "eta_cutoff": 0.25,
    "xtc_probability": 0.5,
    "xtc_threshold": 0.375,
    "penalty_window": 4,
    "logprobs": 2,
}
FULL = SamplingParams(**NUMBERS, logit_bias={1: 2.0, 4: -math.inf}, logprob_token_ids=[3, 0])
GIVEN = {name: [value] for name, value in NUMBERS.items()}
GIVEN |= {"logit_bias": [0, 2, 0, 0, -math.inf], "logprob_token_ids": [3, 0, -1]}
OFF = {name: [pytest.approx(DEFAULTS[name])] for name in NUMBERS}
OFF |= {"logprobs": [-1], "logit_bias": [0] * 5, "logprob_token_ids": [-1] * 3}
NO_HISTORY = [-1] * 8


@pytest.fixture
def table():
    return RequestTable(CONFIG, "cpu", backend="portable")


def row(requests, index):
    return {name: requests.read(name)[index].tolist() for name in GIVEN}


def test_every_setting_of_those_features_is_covered():
    assert {name for name, setting in SETTINGS.items() if setting.feature in FEATURES} <= set(GIVEN)


def test_a_row_reads_its_own_request_and_a_reused_slot_shows_nothing_of_the_last(table):
    old = table.add(FULL, prompt_ids=[1, 2, 3])
    full = table.add(FULL, prompt_ids=[4, 99, 0], output_ids=[2])
    table.batch([old])
    table.remove(old)
    plain = table.add(SamplingParams(), prompt_ids=[3, 3])
    assert plain == old
    requests = RowRequests(table.batch([full, plain, -1]), CONFIG)
    assert [row(requests, index) for index in range(3)] == [GIVEN, OFF, OFF]
    assert requests.history().tolist() == [[4, -1, 0, 2, -1, -1, -1, -1], NO_HISTORY, NO_HISTORY]
    assert requests.prompt_length().tolist() == [[3], [0], [0]]


def test_the_history_has_commits_and_each_rows_drafts(table):
    slots = [table.add(FULL, prompt_ids=[4]), table.add(SamplingParams(), prompt_ids=[4])]
    result = SampleResult(tokens=torch.tensor([3, 3]), status=torch.zeros(2, dtype=torch.int32))
    table.commit(table.batch(slots), result)
    batch = table.batch(slots, drafts=torch.tensor([[1, 2], [1, 2]]))
    due = [(ids + NO_HISTORY)[:8] for ids in ([4, 3], [4, 3, 1], [4, 3, 1, 2], [], [], [])]
    assert RowRequests(batch, CONFIG).history().tolist() == due


def test_a_row_past_the_history_is_invalid_and_reads_as_the_defaults(table):
    batch = table.batch([table.add(FULL, prompt_ids=[1] * 8)])
    assert RowRequests(batch, CONFIG).history().tolist() == [[1] * 8]
    requests = RowRequests(replace(batch, steps=batch.steps + 1), CONFIG)
    assert requests.settings.invalid.tolist() == [[True]]
    assert (row(requests, 0), requests.history().tolist()) == (OFF, [NO_HISTORY])


def test_without_the_features_the_defaults_come_in_the_same_shapes_and_dtypes(table):
    one = torch.zeros(1, dtype=torch.int64)
    bare = RowRequests(Batch(slots=one, steps=one, seed=one), replace(CONFIG, features=()))
    full = RowRequests(table.batch([table.add(FULL)]), CONFIG)
    assert (row(bare, 0), bare.history().tolist()) == (OFF, [NO_HISTORY])
    for name in GIVEN:
        assert bare.read(name).dtype == full.read(name).dtype
    for requests in bare, full:
        assert requests.history().dtype == requests.prompt_length().dtype == torch.int32


def test_another_name_is_refused_with_the_choices(table):
    with pytest.raises(ValueError, match=r"'top_p' cannot be read.*`settings`.*'typical_p'"):
        RowRequests(table.batch([-1]), CONFIG).read("top_p")
