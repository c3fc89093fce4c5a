"""llama.cpp's server, and Ollama, which hands its options on to it."""

import math
from collections.abc import Mapping
from typing import Any

from ..checks import biases, flag, shown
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

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_DEFAULT_BREAKERS = {"\n", ":", '"', "*"}
_BREAKERS = ("dry_breaker_ids", "dry_breaker_sequences")

# The default chain, in order. For each stage: its letter and names, and the settings that start it.
_CHAIN = {
    ("e", "penalties"): _PENALTIES,
    ("d", "dry"): ("dry_multiplier",),
    ("s", "topnsigma"): ("top_n_sigma",),
    ("k", "topk"): ("top_k",),
    ("y", "typp", "typ"): ("typical_p",),
    ("p", "topp", "nucleus"): ("top_p",),
    ("m", "minp"): ("min_p",),
    ("x", "xtc"): ("xtc_probability",),
    ("t", "temperature", "temp"): ("temperature",),
}
_STAGES = {name: stage for names, stage in _CHAIN.items() for name in names}


def _biases(value: Any) -> Any:
    """An object, or a list of [id, bias] in which an id's biases add up."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list):
        return value
    total: dict[int, float] = {}
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(f"logit_bias holds {shown(pair)}; give pairs of an id and a bias")
        key, bias = pair
        if isinstance(key, str) and not (isinstance(value, Mapping) and key.isdigit()):
            raise ValueError(f"logit_bias holds the text {shown(key)}; give its token ids")
        if not isinstance(key, str) and not is_number(key):
            raise ValueError(f"logit_bias holds {shown(key)} in place of a token id")
        for token, added in biases("logit_bias", {key: bias}).items():
            total[token] = total.get(token, 0.0) + added
    return total


def _follow_chain(samplers: Any, settings: Reading) -> None:
    """A stage that the request leaves out is off. The order of the others is the config's."""
    if not isinstance(samplers, str | list) or not all(isinstance(n, str) for n in samplers):
        raise ValueError("samplers must be a list of names, or a string of their letters")
    names = [name.lower().replace("_", "").replace("-", "") for name in samplers]
    if "infill" in names or "i" in names:
        raise ValueError("samplers lists infill, which tokendraw lacks")
    listed = [_STAGES[name] for name in names if name in _STAGES]  # llama.cpp skips the rest too
    for stage in _CHAIN.values():
        if stage not in listed:
            settings.turn_off(*stage)
    running = [stage for stage in listed if settings.is_on(*stage)]
    if running != [stage for stage in _CHAIN.values() if stage in running]:
        raise ValueError(
            f"samplers={shown(samplers)} reorders llama.cpp's stages; a request cannot do so here"
        )


def _read_logprobs(body: Json) -> int | None:
    if body.get("logprobs") is True or ("top_logprobs" in body and "n_probs" not in body):
        return chat_logprobs(body, 20)
    name = "n_probs" if "n_probs" in body else "logprobs"
    count = body.get(name, 0)
    return logprob_count(name, clamped(0, math.inf)(count or 0)) or None


def _check_breakers(breakers: Any, settings: Reading) -> None:
    """The caller's own breakers stand for the default breakers."""
    is_default = isinstance(breakers, list) and set(map(str, breakers)) == _DEFAULT_BREAKERS
    if breakers == []:
        settings.turn_off(*_BREAKERS)
    elif not (is_default and settings.is_on(*_BREAKERS)):
        raise ValueError(
            "dry_sequence_breakers are text; take them out, and pass their ids as dry_breaker_ids "
            "or dry_breaker_sequences"
        )


def _finish(body: Json, options: Json, settings: Reading) -> None:
    if options.get("repeat_last_n") == 0:
        settings.turn_off(*_PENALTIES)
    if options.get("dry_penalty_last_n") == 0:
        settings.turn_off("dry_multiplier")
    if settings.get("xtc_threshold", 0) > 0.5:
        settings.turn_off("xtc_probability")
    if "samplers" in options:
        _follow_chain(options["samplers"], settings)
    if settings.get("dry_multiplier") and "dry_sequence_breakers" in options:
        _check_breakers(options["dry_sequence_breakers"], settings)
    if flag("ignore_eos", options.get("ignore_eos", False)):  # here it bans the stop tokens
        if not settings.get("stop_token_ids"):
            raise ValueError(
                "ignore_eos needs the model's stop_token_ids; pass them to from_request"
            )
        bans = dict.fromkeys(settings["stop_token_ids"], -math.inf)
        settings["logit_bias"] = (settings.get("logit_bias") or {}) | bans
    if "thinking_budget_tokens" in options and "reasoning_budget_tokens" not in options:
        budget = unset_at(-1)(options["thinking_budget_tokens"])
        settings["thinking_budget"] = settings.check(
            "thinking_budget", budget, "thinking_budget_tokens"
        )
    if options.get("reasoning_budget_message") == "":
        settings.turn_off("thinking_message_ids")
    elif settings.get("thinking_budget") is not None and options.get("reasoning_budget_message"):
        raise ValueError(
            "reasoning_budget_message is text; take it out, and pass its ids as "
            "thinking_message_ids"
        )
    if (count := _read_logprobs(body)) is not None:
        settings["logprobs"] = count
        if options.get("post_sampling_probs"):
            raise ValueError(
                'post_sampling_probs is chosen in the config, as logprobs_mode="processed"'
            )


def _finish_ollama(body: Json, options: Json, settings: Reading) -> None:
    if options.get("repeat_last_n") == 0:
        settings.turn_off(*_PENALTIES)
    if flag("logprobs", body.get("logprobs", False)):
        settings["logprobs"] = chat_logprobs(body, 0)


_SHARE = clamped(0, 1)
_COMMON = {
    **same_names("frequency_penalty", "presence_penalty"),
    **{name: Field(name, _SHARE) for name in ("top_p", "min_p", "typical_p")},
    "temperature": Field("temperature", clamped(0, math.inf)),
    "top_k": Field("top_k", lambda k: None if is_number(k) and k <= 0 else k),
    "seed": Field("seed", unset_at(-1, 2**32 - 1)),  # a uint32 there
    "repetition_penalty": Field("repeat_penalty"),
    "penalty_window": Field("repeat_last_n", unset_at(-1)),
}

LLAMA_CPP = Dialect(
    name="llama.cpp",
    fields={
        **_COMMON,
        **same_names("dry_multiplier", "dry_allowed_length"),
        **{name: Field(name, _SHARE) for name in ("xtc_probability", "xtc_threshold")},
        "top_n_sigma": Field("top_n_sigma", clamped(0, math.inf)),
        "dry_base": Field("dry_base", lambda base: None if is_number(base) and base < 1 else base),
        "dry_window": Field("dry_penalty_last_n", unset_at(-1)),
        "logit_bias": Field("logit_bias", _biases),
        "thinking_budget": Field("reasoning_budget_tokens", unset_at(-1)),
    },
    defaults={
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "penalty_window": 64,
        "dry_window": 64,
    },
    finish=_finish,
)

OLLAMA = Dialect(
    name="ollama",
    fields=_COMMON,
    defaults={"temperature": 0.8, "top_k": 40, "top_p": 0.9, "penalty_window": 64},
    finish=_finish_ollama,
    section="options",
)
