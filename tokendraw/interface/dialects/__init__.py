"""Reads the sampling options in a request to OpenAI, vLLM, llama.cpp or Ollama."""

from collections.abc import Mapping
from typing import Any

from ..checks import Setting, check_choice
from .dialect import Dialect, Reading
from .llama_cpp import LLAMA_CPP, OLLAMA
from .openai import OPENAI, VLLM
from .refusals import refuse_foreign, refuse_lacking

DIALECTS: dict[str, Dialect] = {d.name: d for d in (OPENAI, VLLM, LLAMA_CPP, OLLAMA)}
# From each dialect's name for a setting to ours.
_ALIASES = {field.name: name for d in DIALECTS.values() for name, field in d.fields.items()}


def read_request(
    body: Any, dialect_name: str, defaults: Mapping[str, Any], table: Mapping[str, Setting]
) -> dict[str, Any]:
    """The arguments of `SamplingParams`: the request's, over `defaults`, over the dialect's."""
    dialect = DIALECTS[check_choice("dialect", dialect_name, DIALECTS)]
    body = _without_nulls("the request", body)
    options = body
    if dialect.section:
        options = _without_nulls(dialect.section, body.get(dialect.section, {}))
    refuse_lacking(body | options)
    refuse_foreign(body, options, dialect, _ALIASES, table)
    for name in defaults.keys() - table.keys():
        raise TypeError(f"from_request() got an unexpected keyword argument {name!r}")
    settings = Reading(table)
    own = {name: settings.check(name, v, name) for name, v in defaults.items() if v is not None}
    settings.update(dialect.defaults, **own)
    for name, field in dialect.fields.items():
        if field.name in options:
            settings[name] = settings.check(name, field.convert(options[field.name]), field.name)
    if "stop_token_ids" in own:  # a request adds to the model's
        both = (*own["stop_token_ids"], *settings["stop_token_ids"])
        settings["stop_token_ids"] = tuple(dict.fromkeys(both))
    dialect.finish(body, options, settings)
    for name, field in dialect.fields.items():
        missing = [other for other in table[name].needs if not settings.get(other)]
        if missing and settings.is_on(name):
            raise ValueError(
                f"{field.name} needs the model's {' and '.join(missing)}; pass them to from_request"
            )
    return settings


def _without_nulls(name: str, fields: Any) -> dict[str, Any]:
    """In every dialect, null is the same as leaving a field out."""
    if not isinstance(fields, Mapping):
        raise ValueError(f"{name} must be a parsed JSON object, not {type(fields).__name__}")
    return {key: value for key, value in fields.items() if value is not None}
