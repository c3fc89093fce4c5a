import math
import multiprocessing

import numpy as np
import pytest
import torch

import tokendraw
from tokendraw import SamplingError, Status

LOGITS = torch.zeros(4, 1000)  # flat, so that any other noise gives other tokens


def tokens(logits=LOGITS, **settings):
    return tokendraw.sample(logits, **settings).tokens.tolist()


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_a_setting_by_row_equals_each_row_with_its_scalar(kind):
    logits = torch.linspace(0, -3, 1000).expand(4, -1)
    by_row = {
        "temperature": [0, 0.5, 1, 2],
        "top_k": [5, 0, -1, 2**40],
        "top_p": [1, 0.5, 0.75, 1],
        "min_p": [0, 0, 0, 0.5],
        "seed": [1, -2, 2**62, 0],
        "step": [0, 7, 2**31 - 1, 3],
        "sample_index": [0, 1, 0, 2**31 - 1],
    }
    due = [tokens(logits[:1], **{k: v[row] for k, v in by_row.items()})[0] for row in range(4)]
    assert tokens(logits, **{name: kind(values) for name, values in by_row.items()}) == due


def test_a_scalar_seed_is_that_seed_for_every_row_in_any_form():
    due = tokens(seed=2**64 - 5, step=3)
    assert len(set(due)) == 1
    unsigned = torch.tensor([2**64 - 5] * 4, dtype=torch.uint64)
    narrow = torch.tensor(-5, dtype=torch.int32)
    for seed in (-5, np.int8(-5), np.array(-5), narrow, unsigned, unsigned.numpy()):
        assert tokens(seed=seed, step=torch.tensor(3)) == due, seed


def test_seeded_rows_stay_fixed_beside_unseeded_ones():
    drawn = [tokens(seed=[7, None, None, 7], step=0) for _ in range(5)]
    assert {(first, last) for first, _, _, last in drawn} == {tuple(tokens(seed=7, step=0)[:2])}
    assert len({tuple(row) for row in drawn}) == 5


def test_only_unseeded_calls_use_torchs_generator():
    torch.manual_seed(3)
    first, second = tokens(), tokens()
    torch.manual_seed(3)
    tokens(seed=1, step=0)
    tokens(seed=1, step=0, logprobs=1, backend="reference")
    assert tokens() == first != second


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([[0.0]], "must be a tensor"),
        (torch.zeros(5), r"logits\[None\]"),
        (torch.zeros(1, 2, 5), r"logits\[:, -1\]"),
        (torch.zeros(1, 5, dtype=torch.float64), "dtype torch.float64"),
        (torch.zeros(1, 5, dtype=torch.int64), "dtype torch.int64"),
        (torch.zeros(1, 5).to_sparse(), "dense"),
        (torch.zeros(1, 0), "vocab_size=0"),
        (torch.zeros(1).expand(1, 2**20 + 1), "to 1048576"),
        (torch.zeros(1).expand(2**20 + 1, 1), "limit of 1048576"),
    ],
)
def test_bad_logits_are_refused_with_advice(logits, message):
    with pytest.raises(ValueError, match=message):
        tokendraw.sample(logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 0}, "seed needs a step"),
        ({"seed": [None, None, 1, None]}, "seed needs a step"),
        ({"seed": 0, "logprobs": 1}, "seed needs a step"),
        ({"seed": 0, "step": -1}, "step=-1"),
        ({"seed": 0, "step": [0, None, 0, 0]}, r"step\[1\]=None"),
        ({"top_p": [0.5, 0.5, 2, 0.5]}, r"top_p\[2\]=2"),
        ({"top_p": [0.5]}, "1 values, but logits have 4 rows"),
        ({"top_p": torch.ones(4, 1)}, r"must be \[\] or \[4\]"),
        ({"top_p": torch.ones(4, device="meta")}, "is on meta"),
        ({"top_k": torch.ones(4)}, "top_k has dtype torch.float32"),
        ({"temperature": "0.7"}, "temperature='0.7'"),
        ({"vocab_size": 1001}, "fewer than vocab_size=1001"),
        ({"vocab_size": 0}, "vocab_size=0"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        tokendraw.sample(LOGITS, **settings)


@pytest.mark.parametrize("value", [0.5, None])
def test_a_misspelt_setting_is_not_ignored(value):
    with pytest.raises(TypeError, match="temprature"):
        tokendraw.sample(LOGITS, temprature=value)


@pytest.mark.parametrize(
    ("name", "bad"),
    [("top_k", 1 - 2**32), ("sample_index", 2**32), ("sample_index", -(2**32)), ("step", 2**32)],
)
def test_a_bad_value_in_a_tensor_does_not_wrap_into_range(name, bad):
    result = tokendraw.sample(LOGITS, **{name: torch.tensor([1, bad, 1, 1])}, check=False)
    assert result.status.tolist() == [Status.OK, Status.INVALID, Status.OK, Status.OK]


def test_a_failed_row_raises_unless_check_is_off():
    logits = torch.tensor([[0.0, 1.0], [math.nan, 1.0]])
    with pytest.raises(SamplingError, match="row 1: NAN"):
        tokendraw.sample(logits)
    with pytest.raises(SamplingError, match="row 0: NAN"):
        tokendraw.sample(logits[1:])
    assert tokens(logits, temperature=0, check=False) == [1, 0]


def test_no_rows_give_no_tokens():
    assert tokens(LOGITS[:0], seed=[], step=0, top_p=0.5) == tokens(LOGITS[:0]) == []


def test_torchs_default_dtype_and_device_make_no_difference():
    settings = {"seed": [1, 2, 3, 4], "step": 0, "top_p": 0.5}
    due = tokens(**settings)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert tokens(**settings) == due
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_draws_the_same_tokens():
    due = tokens(seed=range(4), step=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(tokens, (), {"seed": range(4), "step": 2}).get(120) == due


@pytest.mark.parametrize(
    "option",
    [{"banned_token_ids": [0]}, {"allowed_token_ids": range(1, 100)}, {"banned_sequences": [[0]]}],
)
def test_a_step_is_enough_for_bans_that_read_no_history(option):
    logits, seeded = torch.zeros(20, 100), {"seed": range(20), "step": 4}
    banned = logits.index_fill(1, torch.tensor([0]), -torch.inf)
    due = tokendraw.sample(banned, **seeded).tokens.tolist()
    assert tokendraw.sample(logits, **seeded, **option).tokens.tolist() == due


@pytest.mark.parametrize(
    "option",
    [
        {"presence_penalty": 1},
        {"banned_sequences": [[0, 1]]},
        {"min_tokens": 9, "stop_token_ids": [0]},
    ],
)
def test_a_step_is_not_enough_for_settings_that_read_the_history(option):
    with pytest.raises(ValueError, match="pass the ids"):
        tokendraw.sample(torch.zeros(1, 100), seed=1, step=4, **option)
