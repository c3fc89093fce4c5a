"""How a dialect is described, and the readings that several of them share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..checks import Setting, check_whole, flag
from ..limits import MAX_LOGPROBS

Json = dict[str, Any]


class Reading(dict[str, Any]):
    """The settings read so far, under our names. `table` has each one's default and rule."""

    def __init__(self, table: Mapping[str, Setting]) -> None:
        self.table = table

    def check(self, name: str, value: Any, label: str) -> Any:
        setting = self.table[name]
        return setting.default if value is None else setting.rule(label, value)

    def is_on(self, *names: str) -> bool:
        return any(name in self and self[name] != self.table[name].default for name in names)

    def turn_off(self, *names: str) -> None:
        self.update({name: self.table[name].default for name in names})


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
    finish: Callable[[Json, Json, Reading], None]
    section: str | None = None


def same_names(*names: str) -> dict[str, Field]:
    return {name: Field(name) for name in names}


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
    return check_whole(name, value, 0, MAX_LOGPROBS)


def chat_logprobs(body: Json, default_count: int) -> int | None:
    """The pair of a flag `logprobs` and a count `top_logprobs`."""
    count = logprob_count("top_logprobs", body.get("top_logprobs", default_count))
    if flag("logprobs", body.get("logprobs", False)):
        return count
    if body.get("top_logprobs"):
        raise ValueError("top_logprobs needs logprobs=true")
    return None
