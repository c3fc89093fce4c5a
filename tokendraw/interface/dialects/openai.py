"""OpenAI's chat, completions and responses, and vLLM's extension of the three."""

import math
from collections.abc import Mapping
from typing import Any

from .dialect import (
    Dialect,
    Field,
    Json,
    Reading,
    chat_logprobs,
    clamped,
    is_number,
    logprob_count,
    same_names,
    unset_at,
)

_VLLM_LOWEST_TEMPERATURE = 0.01
_VLLM_LARGEST_BIAS = 100


def _read_logprobs(body: Json, options: Json, settings: Reading) -> None:
    count: int | None = None
    included = body.get("include")
    if not isinstance(body.get("logprobs", False), bool):  # completions
        count = logprob_count("logprobs", body["logprobs"])
    elif isinstance(included, list) and "message.output_text.logprobs" in included:  # responses
        count = logprob_count("top_logprobs", body.get("top_logprobs", 0))
    elif "logprobs" in body or "input" not in body:
        count = chat_logprobs(body, 0)
    if count is not None:
        settings["logprobs"] = count


def _finish_vllm(body: Json, options: Json, settings: Reading) -> None:
    _read_logprobs(body, options, settings)
    if body.get("logprob_token_ids"):  # they take the place of the likeliest tokens
        settings["logprobs"] = None


def _vllm_temperature(value: Any) -> Any:
    return max(value, _VLLM_LOWEST_TEMPERATURE) if is_number(value) and value > 0 else value


def _vllm_biases(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    clamp = clamped(-_VLLM_LARGEST_BIAS, _VLLM_LARGEST_BIAS)
    return {token: bias if bias == -math.inf else clamp(bias) for token, bias in value.items()}


OPENAI = Dialect(
    name="openai",
    fields=same_names(
        "temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias"
    ),
    defaults={},
    finish=_read_logprobs,
)

VLLM = Dialect(
    name="vllm",
    fields={
        **OPENAI.fields,
        **same_names("top_k", "min_p", "repetition_penalty", "min_tokens", "stop_token_ids"),
        **same_names("allowed_token_ids", "logprob_token_ids"),
        "temperature": Field("temperature", _vllm_temperature),
        "seed": Field("seed", unset_at(-1)),
        "logit_bias": Field("logit_bias", _vllm_biases),
        "thinking_budget": Field("thinking_token_budget", unset_at(-1)),
        # There, true does not insist: with no watermark configured, the request runs unmarked.
        "watermark": Field("watermarking", lambda value: None if value is True else value),
    },
    defaults={},
    finish=_finish_vllm,
)
