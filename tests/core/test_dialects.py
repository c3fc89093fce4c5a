"""A request's JSON means what it means to the server that it was written for."""

import json
import math
import random

import pytest
import torch

import tokendraw
from tokendraw import SamplingParams
from tokendraw.interface.dialects import DIALECTS
from tokendraw.interface.dialects.refusals import LACKING

LLAMA = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
DEFAULTS = {
    "openai": {},
    "vllm": {},
    "llama.cpp": LLAMA | {"penalty_window": 64, "dry_window": 64},
    "ollama": {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "penalty_window": 64},
}
MODEL = {"stop_token_ids": [9], "thinking_start_ids": [7], "thinking_end_ids": [8]}
RESPONSES = {"input": "Hi", "include": ["message.output_text.logprobs"]}

READINGS = [
    ("openai", {"temperature": 0, "top_p": 0.5}, {"temperature": 0, "top_p": 0.5}),
    ("openai", {"seed": -1, "logit_bias": {"2": -100}}, {"seed": -1, "logit_bias": {2: -100}}),
    ("openai", {"logprobs": True}, {"logprobs": 0}),
    ("openai", {"logprobs": True, "top_logprobs": 5.0}, {"logprobs": 5}),
    ("openai", {"logprobs": False, "top_logprobs": 0}, {}),
    ("openai", {"logprobs": 0}, {"logprobs": 0}),
    ("openai", {"logprobs": 1, "n": 3, "best_of": 3}, {"logprobs": 1}),
    ("openai", RESPONSES, {"logprobs": 0}),
    ("openai", RESPONSES | {"top_logprobs": 3}, {"logprobs": 3}),
    ("openai", {"input": "Hi", "top_logprobs": 3}, {}),
    ("openai", {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "dry_base": 2}, {}),
    ("vllm", {"seed": -1, "top_k": -1, "thinking_token_budget": -1}, {"top_k": -1}),
    ("vllm", {"temperature": 0.001}, {"temperature": 0.01}),
    (
        "vllm",
        {"temperature": 0, "repetition_penalty": 2},
        {"temperature": 0, "repetition_penalty": 2},
    ),
    ("vllm", {"logit_bias": {"1": 500, "2": -500}}, {"logit_bias": {1: 100, 2: -100}}),
    (
        "vllm",
        {"min_tokens": 2, "stop_token_ids": [3, 9]},
        {"min_tokens": 2, "stop_token_ids": [9, 3]},
    ),
    ("vllm", {"thinking_token_budget": 0}, {"thinking_budget": 0}),
    ("vllm", {"logprobs": 3, "logprob_token_ids": [4]}, {"logprob_token_ids": [4]}),
    ("vllm", {"watermarking": False}, {"watermark": False}),
    ("vllm", {"watermarking": True, "ignore_eos": True, "bad_words": []}, {}),
    ("llama.cpp", {"top_n_sigma": -1, "seed": -1, "n_probs": 0, "mirostat": 0, "min_keep": 1}, {}),
    ("llama.cpp", {"seed": 2**32 - 1, "adaptive_target": -1, "mirostat_tau": 5, "grammar": ""}, {}),
    (
        "llama.cpp",
        {"seed": 0, "top_k": -5, "temperature": -1},
        {"seed": 0, "top_k": None, "temperature": 0},
    ),
    ("llama.cpp", {"top_p": 1.5, "min_p": -1, "typical_p": 2}, {"top_p": 1, "min_p": 0}),
    ("llama.cpp", {"repeat_penalty": 2, "repetition_penalty": 3}, {"repetition_penalty": 2}),
    (
        "llama.cpp",
        {"repeat_penalty": 2, "repeat_last_n": -1},
        {"repetition_penalty": 2, "penalty_window": 0},
    ),
    (
        "llama.cpp",
        {"repeat_penalty": 2, "presence_penalty": 1, "repeat_last_n": 0},
        {"penalty_window": 0},
    ),
    (
        "llama.cpp",
        {"dry_multiplier": 1, "dry_penalty_last_n": -1, "dry_base": 0},
        {"dry_multiplier": 1, "dry_window": 0},
    ),
    ("llama.cpp", {"dry_multiplier": 1, "dry_penalty_last_n": 0}, {"dry_window": 0}),
    ("llama.cpp", {"dry_sequence_breakers": ["x"]}, {}),
    ("llama.cpp", {"xtc_probability": 1, "xtc_threshold": 0.6}, {"xtc_threshold": 0.6}),
    (
        "llama.cpp",
        {"logit_bias": [[2, False], [3, 1], [3, 2]]},
        {"logit_bias": {2: -math.inf, 3: 3}},
    ),
    ("llama.cpp", {"logit_bias": {"2": False}}, {"logit_bias": {2: -math.inf}}),
    ("llama.cpp", {"logit_bias": [], "ignore_eos": True}, {"logit_bias": {9: -math.inf}}),
    ("llama.cpp", {"n_probs": 3, "logprobs": 5}, {"logprobs": 3}),
    ("llama.cpp", {"logprobs": 5}, {"logprobs": 5}),
    ("llama.cpp", {"logprobs": True}, {"logprobs": 20}),
    ("llama.cpp", {"logprobs": False}, {}),
    ("llama.cpp", {"thinking_budget_tokens": 4}, {"thinking_budget": 4}),
    ("llama.cpp", {"samplers": "edskypmxt"}, {}),
    ("llama.cpp", {"samplers": ["top_k", "Temp", "xtc"]}, {"top_p": 1, "min_p": 0}),
    ("ollama", {"options": {"seed": -1, "num_predict": 9, "mirostat": 0, "tfs_z": 1}}, {}),
    ("ollama", {"options": {"seed": 42.0, "top_k": 0}}, {"seed": 42, "top_k": None}),
    ("ollama", {"options": {"repeat_penalty": 2, "repeat_last_n": 0}}, {"penalty_window": 0}),
    ("ollama", {"logprobs": True, "top_logprobs": 2}, {"logprobs": 2}),
    ("ollama", {"top_logprobs": 2, "options": None}, {}),
]

REFUSALS = [
    ("openai", {"top_logprobs": 2}, "top_logprobs needs logprobs"),
    ("openai", {"logprobs": "yes"}, "logprobs='yes'"),
    ("openai", {"best_of": 3}, "best_of"),
    ("openai", {"top_k": 5}, "top_k is not an option"),
    ("openai", {"temperature": "0.7"}, "temperature='0.7'"),
    ("vllm", {"use_beam_search": True}, "use_beam_search"),
    ("vllm", {"bad_words": ["no"]}, "bad_words.*banned_sequences"),
    ("vllm", {"structured_outputs": {"regex": "a"}}, "structured_outputs.*grammar_mask"),
    ("vllm", {"logprobs": -1}, "logprobs=-1 asks for every"),
    ("vllm", {"min_tokens": 2}, "min_tokens needs the model's stop_token_ids"),
    ("vllm", {"thinking_token_budget": 2}, "thinking_token_budget needs"),
    ("vllm", {"repeat_penalty": 2}, "is written repetition_penalty"),
    ("llama.cpp", {"mirostat": 2}, "mirostat=2"),
    ("llama.cpp", {"dynatemp_range": 0.5}, "dynatemp_range"),
    ("llama.cpp", {"adaptive_target": 0}, "adaptive_target"),
    ("llama.cpp", {"min_keep": 2}, "min_keep"),
    ("llama.cpp", {"repeat_penalty": -1}, "repeat_penalty=-1"),
    ("llama.cpp", {"repeat_last_n": -2}, "repeat_last_n=-2"),
    ("llama.cpp", {"logit_bias": [["Hello", 1]]}, "the text 'Hello'"),
    ("llama.cpp", {"logit_bias": [["12", 1]]}, "the text '12'"),
    ("llama.cpp", {"samplers": ["temperature", "top_k"]}, "samplers=.* reorders"),
    ("llama.cpp", {"samplers": "ki"}, "infill"),
    ("llama.cpp", {"dry_multiplier": 1, "dry_sequence_breakers": ["x"]}, "dry_sequence_breakers"),
    ("llama.cpp", {"ignore_eos": True}, "ignore_eos needs"),
    ("llama.cpp", {"n_probs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
    ("ollama", {"options": {"mirostat": 1}}, "mirostat"),
    ("ollama", {"temperature": 0}, "is written options.temperature"),
    ("ollama", {"options": []}, "options must be a parsed JSON object"),
    ("openai", '{"seed": 1}', "parsed JSON object, not str"),
    ("anthropic", {}, "dialect='anthropic'"),
]


@pytest.mark.parametrize(("dialect", "body", "due"), READINGS, ids=str)
def test_a_request_is_read_as_its_server_reads_it(dialect, body, due):
    before = json.dumps(body)
    read = SamplingParams.from_request(body, dialect=dialect, **MODEL)
    assert read == SamplingParams(**MODEL | DEFAULTS[dialect] | due)
    assert json.dumps(body) == before


@pytest.mark.parametrize(("dialect", "body", "message"), REFUSALS, ids=str)
def test_what_cannot_be_followed_is_refused_by_name(dialect, body, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams.from_request(body, dialect=dialect)


NAMES = sorted(
    {field.name for dialect in DIALECTS.values() for field in dialect.fields.values()}
    | {*LACKING, "logprobs", "top_logprobs", "n_probs", "samplers", "include", "ignore_eos"}
    | {"dry_sequence_breakers", "thinking_budget_tokens", "post_sampling_probs"}
)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_null_and_fields_about_other_things_leave_the_defaults(dialect):
    others = {"model": "m", "messages": [], "stream": True, "stop": ["x"], "max_tokens": 5, "n": 2}
    body = others | dict.fromkeys(NAMES) | {"options": dict.fromkeys(NAMES) | {"num_ctx": 8}}
    assert SamplingParams.from_request(body, dialect) == SamplingParams(**DEFAULTS[dialect])


def test_the_servers_defaults_lie_between_the_dialects_and_the_request():
    body = {"temperature": 0.1, "dry_multiplier": 1, "dry_sequence_breakers": list('\n:"*')}
    own = {"temperature": 0.6, "top_k": 20, "dry_breaker_ids": [4]}
    read = SamplingParams.from_request(body, "llama.cpp", **own)
    assert (read.temperature, read.top_k, read.top_p, read.dry_breaker_ids) == (0.1, 20, 0.95, (4,))
    with pytest.raises(TypeError, match="top_q"):
        SamplingParams.from_request({}, top_q=1)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_any_json_gives_settings_or_a_value_error(dialect):
    values = [0, 1, -1, 0.5, 2.0, 10**400, math.inf, math.nan, True, False, "", "k", [], [1], [[1]]]
    values += [["a"], [[1, 2]], [[[], 1]], [[1, "a"]], [{}], {}, {"1": 1}, {"²": 1}, {"1": []}]
    chance, outcomes = random.Random(0), set()
    for _ in range(3000):
        fields = {name: chance.choice(values) for name in chance.sample(NAMES, 2)}
        body = {"options": fields} if dialect == "ollama" and chance.random() < 0.8 else fields
        try:
            outcomes.add(type(SamplingParams.from_request(body, dialect, **MODEL)))
        except ValueError as error:
            assert any(name in str(error) for name in fields), fields
            outcomes.add(ValueError)
    assert outcomes == {SamplingParams, ValueError}


def test_logprobs_and_masks_go_into_strict_json():
    logits = torch.tensor([[0, 0, -math.inf], [0, 0, 0], [math.nan, 0, 0]])
    settings = {"logprobs": [3, None, 1], "logprob_token_ids": [[2], [], []], "entropy": True}
    result = tokendraw.sample(
        logits,
        mask_width=2,
        forced_tokens=[1, -1, -1],
        check=False,
        backend="reference",
        **settings,
    )
    rows = json.loads(json.dumps(result.logprobs.tolist(), allow_nan=False))
    half = pytest.approx(-math.log(2))
    due = {"chosen": half, "rank": 2, "top_ids": [0, 1], "top": [half, half], "named": [-9999]}
    assert rows == [due | {"entropy": pytest.approx(math.log(2))}, None, None]
    assert json.dumps(result.masks.tolist()) == "[[1], [0, 1, 2], []]"
    assert json.dumps(tokendraw.HostMasks(result.masks).lists().tolist()) == "[[1], [0, 1, 2]]"


def test_the_servers_ids_stand_for_llama_cpps_text_until_a_request_takes_that_away():
    own = {"thinking_start_ids": [1], "thinking_end_ids": [2], "thinking_message_ids": [7, 8]}
    own |= {"dry_breaker_sequences": [[5, 6]], "dry_multiplier": 1, "thinking_budget": 3}

    def read(**body):
        params = SamplingParams.from_request(body, "llama.cpp", **own)
        return params.thinking_message_ids, params.dry_breaker_sequences

    assert read() == read(dry_sequence_breakers=list('\n:"*')) == ((7, 8), ((5, 6),))
    assert read(reasoning_budget_message="", dry_sequence_breakers=[]) == ((), ())
    with pytest.raises(ValueError, match=r"is text.*thinking_message_ids"):
        read(reasoning_budget_message="Time is up.")
