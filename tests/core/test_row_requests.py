"""What a vendor's sampler reads by name is what the request said."""

import math
from dataclasses import replace

import pytest
import torch

from tokendraw import Batch, RequestTable, SamplerConfig, SampleResult, SamplingParams, Watermark
from tokendraw.interface.params import DEFAULTS, SETTINGS
from tokendraw.interface.row_requests import RowRequests
from tokendraw.interface.rows import RowSettings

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


LISTS = {
    "banned_sequences": [[1, 2, 3], [0, 4]],
    "dry_breaker_sequences": [[2, 2], [3, 1, 0]],
    "xtc_spared_ids": [4, 1],
    "thinking_start_ids": [0, 0],
    "thinking_end_ids": [1, 1, 2],
    "thinking_message_ids": [3, 4],
}
SETS = {"banned_token_ids": [2, 33], "stop_token_ids": [0, 31], "dry_breaker_ids": [39]}
COUNTS = {"min_tokens": 3, "no_repeat_ngram_size": 2, "dry_window": 6, "thinking_budget": 0}
DRY = {"dry_multiplier": 0.5, "dry_base": 2, "dry_allowed_length": 3}


def further_settings(requests, index):
    def ids(values):
        return values[values >= 0].tolist()

    found = {name: requests.read(name)[index].item() for name in (*COUNTS, "watermark")}
    found |= {name: requests.read(name)[index].nonzero()[:, 0].tolist() for name in SETS}
    for name in LISTS:
        values = requests.read(name)[index]
        assert ((values >= 0).int().diff() >= 0).all()  # the -1s come first
        found[name] = ids(values) if values.ndim == 1 else [ids(v) for v in values if ids(v)]
    found["dry"] = requests.dry_penalties()[index, :6].tolist()
    return found | {"keys": requests.watermark_keys()[index, 0].tolist()}


def test_constraints_dry_and_the_watermark_are_read_by_name_too():
    features = ["thinking_message", "dry_sequences", "xtc_spared"]
    config = SamplerConfig(
        vocab_size=40, max_requests=3, features=features, watermark=Watermark(key=7 << 32 | 5)
    )
    table = RequestTable(config, "cpu", backend="portable")
    given = {**LISTS, **SETS, **COUNTS, **DRY, "xtc_probability": 1}
    longer = given | {name: [[1, 2]] * 9 for name in LISTS if name.endswith("sequences")}
    for slot in [table.add(SamplingParams(**longer)) for _ in range(3)]:
        table.remove(slot)
    slots = [table.add(SamplingParams(**given)), table.add(SamplingParams(watermark=False))]
    allowing = table.add(SamplingParams(allowed_token_ids=range(2, 40), banned_sequences=[[7]]))
    requests = RowRequests(table.batch([*slots, allowing]), config)

    on = {"watermark": True, "dry": [0, 0, 0, 0.5, 1, 2], "keys": [5, 7]}
    assert further_settings(requests, 0) == LISTS | SETS | COUNTS | on
    assert further_settings(requests, 2)["banned_token_ids"] == [0, 1, 7]
    off = {name: [] for name in (*LISTS, *SETS)} | dict.fromkeys(COUNTS, 0)
    off |= {"thinking_budget": -1, "watermark": False, "dry": [0] * 6, "keys": [0, 0]}
    assert further_settings(requests, 1) == off
    assert further_settings(RowRequests(table.batch([-1]), config), 0) == off
    plain = SamplerConfig(vocab_size=40)
    batch = RequestTable(plain, "cpu", backend="portable").batch([-1])
    assert further_settings(RowRequests(batch, plain), 0) == off


def test_every_setting_reaches_a_backend_by_name():
    by_other_means = {*RowSettings._fields, *DRY, "seed", "allowed_token_ids", "logits_processor"}
    assert SETTINGS.keys() - by_other_means == {*GIVEN, *LISTS, *SETS, *COUNTS, "watermark"}
