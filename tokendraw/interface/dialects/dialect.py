"""How a dialect is described, and the readings that several of them share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..checks import flag
from ..limits import MAX_LOGPROBS
from ..params import check_setting

Json = dict[str, Any]


class Field(NamedTuple):
    """A setting in a request. `convert` turns the dialect's value into ours, before the check."""

    name: str
    convert: Callable[[Any], Any] = lambda value: value


class Dialect(NamedTuple):
    """One server's way to write a request.

    Attributes:
        fields: By our name for the setting. `logprobs`, which takes several, is left to `finish`.
        defaults: Those that differ from ours.
        finish: Takes the body, its options and the settings so far, and changes the settings for
            the fields that bear on each other.
        section: The field that holds the options, if the body itself does not.
    """

    name: str
    fields: Mapping[str, Field]
    defaults: Mapping[str, Any]
    finish: Callable[[Json, Json, Json], None]
    section: str | None = None


def same_names(*names: str) -> dict[str, Field]:
    return {name: Field(name) for name in names}


def read_fields(options: Json, dialect: Dialect) -> Json:
    return {
        name: check_setting(name, field.convert(options[field.name]), field.name)
        for name, field in dialect.fields.items()
        if field.name in options
    }


def is_number(value: Any) -> bool:
    """A conversion lets anything else through, for the check to refuse."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def clamped(low: float, high: float) -> Callable[[Any], Any]:
    return lambda value: min(max(value, low), high) if is_number(value) else value


def unset_at(*special: int) -> Callable[[Any], Any]:
    """These values stand for our default, which is "off", "all" or "unseeded"."""
    return lambda value: None if is_number(value) and value in special else value


def logprob_count(name: str, value: Any) -> int:
    if is_number(value) and value == -1:
        raise ValueError(
            f"{name}=-1 asks for every token's logprob; tokendraw lists at most {MAX_LOGPROBS}"
        )
    return check_setting("logprobs", value, name)


def chat_logprobs(body: Json, default_count: int) -> int | None:
    """The pair of a flag `logprobs` and a count `top_logprobs`."""
    count = logprob_count("top_logprobs", body.get("top_logprobs", default_count))
    if flag("logprobs", body.get("logprobs", False)):
        return count
    if body.get("top_logprobs"):
        raise ValueError("top_logprobs needs logprobs=true")
    return None
