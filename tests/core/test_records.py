"""Settings, configs, batches and results refuse bad input where it is given."""

import math
import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch

import tokendraw
from tokendraw import Batch, SamplerConfig, SampleResult, SamplingError, SamplingParams, Status

BAD_SETTINGS = {
    "temperature": [-0.1, math.nan, math.inf, 1e39, 10**400, "1", True],
    "top_k": [-2, -2.0, 2.5, math.inf, True],
    "top_p": [-0.1, 1.01, math.nan, np.float16("nan")],
    "min_p": [-0.1, 1.01, math.nan],
    "seed": [2**64, -(2**63) - 1, 1.5, 2.0**53, "1"],
    "sample_index": [-1, 2**31],
}


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_a_bad_setting_names_itself_its_value_and_its_range(name):
    for value in BAD_SETTINGS[name]:
        with pytest.raises(ValueError, match=r"from \S+ to \S+") as caught:
            SamplingParams(**{name: value})
        assert f"{name}={value!r}" in str(caught.value)


def test_the_ends_of_each_range_are_valid():
    lowest = {"temperature": 0, "top_k": -1, "top_p": 0, "min_p": 0, "seed": -(2**63)}
    highest = {"top_p": 1, "min_p": 1, "seed": 2**64 - 1, "sample_index": 2**31 - 1}
    for settings in (lowest, highest):
        assert settings.items() <= vars(SamplingParams(**settings)).items()


def test_none_means_the_default_and_numpy_scalars_become_plain():
    assert SamplingParams(**dict.fromkeys(vars(SamplingParams()))) == SamplingParams()
    params = SamplingParams(temperature=np.float16(0.5), seed=np.uint64(2**64 - 1))
    assert (type(params.temperature), type(params.seed), params.seed) == (float, int, 2**64 - 1)


def test_settings_keep_their_own_copy_of_a_list_and_survive_pickling():
    banned, bias = [1], {2: 0.5}
    params = SamplingParams(banned_token_ids=banned, logit_bias=bias)
    banned.append(5)
    bias.clear()
    assert (params.banned_token_ids, params.logit_bias) == ((1,), {2: 0.5})
    assert pickle.loads(pickle.dumps(params)) == params
    with pytest.raises(FrozenInstanceError):
        params.top_p = 2


def test_settings_name_the_features_that_they_need():
    assert SamplingParams(top_p=0.5, logit_bias={}, banned_token_ids=[]).features() == {}
    needed = SamplingParams(presence_penalty=1, logprobs=0).features()
    assert needed == {"penalties": "presence_penalty", "logprobs": "logprobs"}


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 0},
        {"vocab_size": 2**20 + 1},
        {"vocab_size": 8.0},
        {"max_requests": 0},
        {"max_rows": -1},
        {"dtypes": torch.bfloat16},
        {"dtypes": [torch.float64]},
        {"dtypes": ["bfloat16"]},
        {"features": "penalties"},
        {"order": "openai"},
        {"logprobs_mode": None},
        {"watermark": 42},
    ],
    ids=str,
)
def test_a_bad_config_names_its_field(changes):
    with pytest.raises(ValueError, match=f"^{next(iter(changes))}"):
        SamplerConfig(**{"vocab_size": 8, **changes})


def test_configs_that_mean_the_same_are_equal():
    short = SamplerConfig(vocab_size=8, dtypes=[torch.bfloat16], features={"entropy"})
    long = SamplerConfig(
        vocab_size=8,
        max_rows=short.max_requests,
        dtypes=(torch.float32, torch.bfloat16),
        features=["logprobs", "entropy"],
    )
    assert len({short, long}) == 1


def test_speculation_makes_room_for_the_drafts_rows():
    config = SamplerConfig(vocab_size=8, max_requests=4, features=["speculation"], max_drafts=2)
    assert config.max_rows == 12


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("slots", [0, 1], "must be a tensor"),
        ("slots", torch.zeros(2, dtype=torch.int32), "must be torch.int64"),
        ("steps", torch.zeros(3, dtype=torch.int64), r"must be \[2\]"),
        ("steps", torch.zeros(4, dtype=torch.int64)[::2], "not contiguous"),
        ("seed", torch.zeros(0, dtype=torch.int64), "is empty"),
        ("seed", torch.zeros(3, 2, dtype=torch.int64), "must be torch.int32"),
        ("temperature", torch.ones(2), r"must be \[3\]"),
        ("top_p", torch.ones(3, dtype=torch.float64), "must be torch.float32"),
        ("min_p", torch.ones(3, device="meta"), "must be on cpu"),
        ("top_k", 5, "must be a tensor"),
        ("forced_tokens", torch.zeros(3, dtype=torch.int64), r"must be \[2\]"),
    ],
)
def test_a_bad_batch_names_its_field_and_what_is_due(name, value, message):
    two_rows = {"slots": torch.arange(2), "steps": torch.arange(2), "seed": torch.arange(3)}
    with pytest.raises(ValueError, match=f"^{name} .*{message}"):
        Batch(**{**two_rows, name: value})


def test_check_names_the_failed_rows_and_shortens_a_long_list():
    status = torch.tensor([Status.OK, Status.NAN, *[Status.EMPTY] * 20], dtype=torch.int32)
    with pytest.raises(SamplingError, match=r"row 1: NAN.*rows 2, 3, .* 4 more: EMPTY") as caught:
        SampleResult(tokens=torch.zeros(22, dtype=torch.int64), status=status).check()
    rows = pickle.loads(pickle.dumps(caught.value)).rows
    assert rows == {1: Status.NAN} | dict.fromkeys(range(2, 22), Status.EMPTY)


def test_a_result_that_was_filled_does_not_carry_the_watermarks_key():
    key = 0x1122334455667788
    config = tokendraw.SamplerConfig(vocab_size=8, watermark=tokendraw.Watermark(key=key))
    table = tokendraw.RequestTable(config, "cpu", backend="reference")
    batch = table.batch([table.add(tokendraw.SamplingParams(seed=0), [1, 2])])
    out = tokendraw.SampleResult.empty(1, "cpu", config)
    sampler = tokendraw.create_sampler("cpu", config, backend="reference")
    sampler.sample(torch.zeros(1, 8), batch, out=out)
    assert key.to_bytes(8, "little") in pickle.dumps(config)
    assert key.to_bytes(8, "little") not in pickle.dumps(out)
