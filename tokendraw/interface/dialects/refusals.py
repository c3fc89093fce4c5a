"""A sampling option that is switched on is followed or refused, and never dropped in silence."""

from collections.abc import Callable, Mapping
from typing import Any

from ..checks import Setting, shown
from .dialect import Dialect, Json, is_number

_CORE = {"temperature", "top_k", "top_p", "min_p", "seed"}

_LACKS = "is a sampling option that tokendraw lacks"
_GRAMMAR = "must be compiled by the server; take it out, and give the batch a grammar_mask"


def _above(limit: float) -> Callable[[Any], bool]:
    return lambda value: not (is_number(value) and value <= limit)


def _has_schema(value: Any) -> bool:
    return value == {} or bool(value)  # the empty schema still asks for JSON


# For each option: whether a value switches it on, and what to say.
LACKING: dict[str, tuple[Callable[[Any], bool], str]] = {
    "mirostat": (bool, _LACKS),
    "dynatemp_range": (_above(0), _LACKS),
    "adaptive_target": (lambda value: not (is_number(value) and value < 0), _LACKS),
    "min_keep": (_above(1), _LACKS),
    "tfs_z": (lambda value: not (is_number(value) and value >= 1), _LACKS),
    "top_a": (bool, _LACKS),
    "use_beam_search": (bool, _LACKS),
    "best_of": (_above(1), _LACKS),
    "logits_processors": (bool, "names code to run; take it out, and pass a logits_processor"),
    "trace_decode_token_ids": (
        bool,
        "is the server's to force; take it out, and use forced_tokens",
    ),
    "bad_words": (bool, "are text; take them out, and pass their tokens as banned_sequences"),
    "grammar": (bool, _GRAMMAR),
    "json_schema": (_has_schema, _GRAMMAR),
    "structured_outputs": (bool, _GRAMMAR),
    "guided_json": (_has_schema, _GRAMMAR),
    "guided_regex": (bool, _GRAMMAR),
    "guided_choice": (bool, _GRAMMAR),
    "guided_grammar": (bool, _GRAMMAR),
}


def refuse_lacking(fields: Json) -> None:
    for name, value in fields.items():
        if name in LACKING and LACKING[name][0](value):
            if name == "best_of" and value == fields.get("n"):  # all are returned: none is picked
                continue
            raise ValueError(f"{name}={shown(value)} {LACKING[name][1]}")


def refuse_foreign(
    body: Json,
    options: Json,
    dialect: Dialect,
    aliases: Mapping[str, str],
    table: Mapping[str, Setting],
) -> None:
    """Refuse a setting under another dialect's name, or in the wrong place.

    Clients that serve several servers send it under each name, and then the dialect's own counts.
    """
    for alias, value in (body | options).items():
        name = aliases.get(alias, alias)
        if name not in table or not _asks(name, table[name], value):
            continue
        field = dialect.fields.get(name)
        if field is None:
            raise ValueError(f"{alias} is not an option of the dialect {dialect.name!r}")
        if field.name not in options:
            place = f"{dialect.section}.{field.name}" if dialect.section else field.name
            raise ValueError(f"{alias} is written {place} in the dialect {dialect.name!r}")


def _asks(name: str, setting: Setting, value: Any) -> bool:
    """Whether the value changes a draw by itself, and does not just tune another setting."""
    if name not in _CORE and (setting.feature is None or name == "logprobs"):
        return False
    if name in ("top_k", "top_n_sigma") and is_number(value):
        return not value <= 0  # NaN too
    if name in ("seed", "thinking_budget") and value == -1:
        return False
    return value not in (setting.default, [], {})
