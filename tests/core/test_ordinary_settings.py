"""Settings as people write them work like clean ones."""

import dataclasses
import itertools
import math
import pickle
from collections import deque
from decimal import Decimal

import numpy as np
import pytest
import torch

import tokendraw
from tokendraw import SamplingParams
from tokendraw.interface.params import SETTINGS

LOGITS = torch.tensor([[0.0, 1.0, 5.0]] * 3)
INTEGERS = [name for name, setting in SETTINGS.items() if setting.rule.text.startswith("Integer")]
COMPANIONS = {"stop_token_ids": [0], "thinking_start_ids": [0], "thinking_end_ids": [1]}


def greedy(**settings):
    return tokendraw.sample(LOGITS, temperature=0, backend="reference", **settings).tokens.tolist()


@pytest.mark.parametrize("name", INTEGERS)
def test_a_whole_number_of_any_type_is_an_integer(name):
    for value in (4.0, np.float16(4), np.array(4), torch.tensor(4), torch.tensor(4.0), Decimal(4)):
        read = getattr(SamplingParams(**{name: value}, **COMPANIONS), name)
        assert (type(read), read) == (int, 4)
    for value in (4.5, torch.tensor(4.5), torch.tensor(True), np.True_, "4", 10**5000):
        with pytest.raises(ValueError, match=f"^{name}="):
            SamplingParams(**{name: value}, **COMPANIONS)


def test_boxed_numbers_flags_and_ids_become_plain():
    boxed = SamplingParams(
        temperature=torch.tensor(0.5, requires_grad=True),
        top_p=Decimal("0.5"),
        watermark=np.False_,
        banned_token_ids=[torch.tensor(1), 2.0],
        logit_bias={torch.tensor(1): np.float32("-inf"), "2": torch.tensor(1.0), 3.0: np.False_},
    )
    bias = {1: -math.inf, 2: 1.0, 3: -math.inf}
    plain = SamplingParams(
        temperature=0.5, top_p=0.5, watermark=False, banned_token_ids=[1, 2], logit_bias=bias
    )
    assert repr(boxed) == repr(plain)


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor, lambda x: iter([x] * 8)])
def test_one_call_takes_whole_floats(kind):
    logits, clean = torch.linspace(0, -1, 99).expand(8, -1), {"top_k": 40, "seed": 42, "step": 3}
    written = {name: kind(float(value)) for name, value in clean.items()}
    due, got = (
        tokendraw.sample(logits, sample_index=range(8), backend="reference", **settings).tokens
        for settings in (clean, written)
    )
    assert torch.equal(due, got)


@pytest.mark.parametrize("bias", [{"2": -100}, {"2": False}, {2: -math.inf}])
def test_a_bias_as_json_gives_it(bias):
    assert greedy(logit_bias=bias) == [1, 1, 1]
    assert greedy(logit_bias=[bias, None, {}]) == [1, 2, 2]
    assert SamplingParams(logit_bias=bias).features() == {"bias": "logit_bias"}


@pytest.mark.parametrize(
    "bias",
    [{"x": 1}, {"-1": 1}, {"²": 1}, {2: True}, {2: math.inf}, {2: math.nan}, {2: 1, "2": 1}],
    ids=str,
)
def test_a_bad_bias_is_refused(bias):
    with pytest.raises(ValueError, match="logit_bias"):
        SamplingParams(logit_bias=bias)


def test_a_setting_that_can_be_read_once_reaches_every_row():
    assert greedy(banned_token_ids=iter([2])) == [1, 1, 1]
    assert greedy(banned_token_ids=map(int, "2"), logprobs=[0, 1, 2]) == [1, 1, 1]
    assert greedy(banned_sequences=[iter([2])], logprobs=[0, 1, 2]) == [1, 1, 1]
    assert greedy(banned_token_ids=(iter(ids) for ids in ([2], [], [1, 2]))) == [1, 2, 0]
    assert greedy(presence_penalty=9, output_ids=iter([2])) == [1, 1, 1]
    assert greedy(presence_penalty=iter([9, 0, 9]), output_ids=deque([2])) == [1, 2, 1]
    with pytest.raises(ValueError, match="seed needs a step"):
        greedy(seed=iter([1, 2, 3]))


def test_an_iterator_with_no_end_is_refused():
    with pytest.raises(ValueError, match="yields more than"):
        greedy(seed=itertools.repeat(1), step=0)


def test_a_list_setting_may_be_off_in_every_row():
    assert greedy(allowed_token_ids=[None] * 3, banned_sequences=[[], None, []]) == [2, 2, 2]


def test_a_callable_list_of_processors_is_one_processor():
    class Processors(list):
        def __call__(self, ids, logits):
            for processor in self:
                logits = processor(ids, logits)
            return logits

    def ban(token):
        return lambda ids, logits: logits.index_fill(1, torch.tensor(token), -math.inf)

    assert greedy(logits_processor=Processors([ban(2), ban(1), ban(1)])) == [0, 0, 0]
    assert greedy(logits_processor=[ban(2), ban(1), None]) == [1, 2, 2]


def test_an_error_quotes_little_of_a_long_value():
    with pytest.raises(ValueError, match="temperature") as caught:
        SamplingParams(temperature="x" * 10**6)
    assert len(str(caught.value)) < 200


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match="temprature"):
        SamplingParams(temprature=None)


def test_a_subclass_keeps_its_fields_and_its_checks():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithLength(SamplingParams):
        max_tokens: int = 16

    class Strict(SamplingParams):
        def __post_init__(self):
            super().__post_init__()
            raise ValueError(f"saw {self.top_k!r}")

    params = dataclasses.replace(WithLength(max_tokens=3), top_k=4.0)
    assert (params.max_tokens, repr(params.top_k)) == (3, "4")
    with pytest.raises(ValueError, match=r"saw 4$"):
        Strict(top_k=4.0)


def test_a_pickle_from_before_a_setting_gets_its_default():
    older = SamplingParams(top_k=3)
    del vars(older)["dry_multiplier"]
    assert vars(pickle.loads(pickle.dumps(older))) == vars(SamplingParams(top_k=3))
