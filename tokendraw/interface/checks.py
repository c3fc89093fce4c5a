"""Rules for values given on the host. Each returns its value in plain form, or raises."""

import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from numbers import Integral, Real
from typing import Any, NamedTuple

from .limits import FLOAT32_MAX, MAX_HISTORY, MAX_SEQUENCE, MAX_VOCAB_SIZE

_LAST_ID = MAX_VOCAB_SIZE - 1
_DIGITS = re.compile(r"[0-9]{1,20}")


@dataclass(frozen=True)
class Rule:
    """What a setting may hold.

    Attributes:
        check: Takes the name to report and the value. Returns the value in plain form.
        text: The valid values, as the manual gives them.
        depth: How deeply a value nests lists.
        highest_id: Finds the highest token id of a value that holds some.
    """

    check: Callable[[str, Any], Any]
    text: str
    depth: int = 0
    highest_id: Callable[[Any], int] | None = None

    def __call__(self, name: str, value: Any) -> Any:
        return self.check(name, value)


class Setting(NamedTuple):
    """A row of `params.SETTINGS`, from which checks, storage, features and the docs follow.

    Attributes:
        default: It is also the value that turns the setting off.
        feature: What a config must list for any other value.
        extends: If `feature` is newer than `FEATURES`, the one of those that it adds to.
        column: Its member of `state.Real` if the default is a float, or else of `state.Integer`.
        needs: Settings that must not be empty while this one is on.
        size: How much of the config's `max_<name>` a value takes.
    """

    default: Any
    rule: Rule
    feature: str | None = None
    extends: str | None = None
    column: str | None = None
    needs: tuple[str, ...] = ()
    size: Callable[[Any], int] | None = None


def shown(value: Any) -> str:
    """A value for an error message. It may come from a client, and be of any size."""
    if isinstance(value, int) and value.bit_length() > 4096:  # Python refuses to print it
        return f"an integer of {value.bit_length()} bits"
    return repr(value) if isinstance(value, Real) else reprlib.repr(value)


def _unboxed(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in an array or a tensor with no dimensions."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _as_number(value: Any) -> int | float:
    """NaN, which is in no range, for anything but a number."""
    value = _unboxed(value)
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return math.nan
    return int(value) if isinstance(value, Integral) else float(value)


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int, or raise `ValueError` unless it is one from `low` to `high`."""
    number = value if type(value) is int else _as_number(value)
    if type(number) is int and low <= number <= high:
        return number
    raise ValueError(f"{name}={shown(value)} is not valid; give an integer from {low} to {high}")


def check_whole(name: str, value: Any, low: int, high: int) -> int:
    """The same, but 40.0 is 40, as it is in JSON."""
    if type(value) is not int:
        number = _as_number(value)
        # Past 2**53 a float stands for several integers, so a seed has lost its last digits.
        if type(number) is float and number.is_integer() and abs(number) < 2**53:
            value = int(number) if low <= number <= high else value
    return check_integer(name, value, low, high)


def check_real(name: str, value: Any, low: float, high: float) -> float:
    number = value if type(value) is float or type(value) is int else _as_number(value)
    if low <= number <= high:
        return float(number)
    raise ValueError(
        f"{name}={shown(value)} is not valid; give a number from {low:.3g} to {high:.3g}"
    )


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={shown(value)} is not valid; give one of {tuple(choices)}")
    return value


def check_names(field: str, names: Collection[str]) -> tuple[str, ...]:
    """Return `names` as a tuple. A bare string is refused: it would be read letter by letter."""
    if (
        isinstance(names, str)
        or not isinstance(names, Collection)
        or not all(isinstance(name, str) for name in names)
    ):
        raise ValueError(f"{field}={names!r} must be a list or tuple of strings")
    return tuple(dict.fromkeys(names))


def _bound(number: int) -> str:
    """Large bounds are powers of two, or one less."""
    if abs(number) < 2**16:
        return f"{number:,}"
    power = round(math.log2(abs(number)))
    return f"-2^{power}" if number < 0 else f"2^{power}" + " - 1" * (number % 2)


def integer(low: int, high: int) -> Rule:
    return Rule(
        lambda name, value: check_whole(name, value, low, high),
        f"Integer, {_bound(low)} to {_bound(high)}",
    )


def real(low: float, high: float) -> Rule:
    return Rule(lambda name, value: check_real(name, value, low, high), f"{low:.3g} to {high:.3g}")


def _check_flag(name: str, value: Any) -> bool:
    if not isinstance(plain := _unboxed(value), bool):
        # The value stays out, as it may be a misplaced watermark key.
        raise ValueError(f"{name} must be True or False, not {type(value).__name__}")
    return plain


def _check_function(name: str, value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{name}={shown(value)} is not valid; give a callable")
    return value


flag = Rule(_check_flag, "True or False")
function = Rule(_check_function, "A callable")


def is_list(value: Any) -> bool:
    """Whether `value` holds items, as a list, a set, an array or an iterator does."""
    if isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0:
        return False
    return isinstance(value, Iterable)


def listed(name: str, values: Any, of: str) -> list[Any]:
    """The items of `values`, which is read once."""
    if not is_list(values):
        raise ValueError(f"{name} must be a list of {of}, not {type(values).__name__}")
    if hasattr(values, "__len__"):
        return values.tolist() if hasattr(values, "tolist") else list(values)
    items = list(islice(values, MAX_HISTORY + 1))  # it may have no end
    if len(items) > MAX_HISTORY:
        raise ValueError(f"{name} yields more than {MAX_HISTORY} values")
    return items


def token_ids(least: int = 0, most: float = math.inf) -> Rule:
    def check(name: str, value: Any) -> tuple[int, ...]:
        ids = value if type(value) in (list, tuple) else listed(name, value, "token ids")
        if not least <= len(ids) <= most:
            wanted = f"at least {least}" if len(ids) < least else f"at most {most}"
            raise ValueError(f"{name} has {len(ids)} ids; give {wanted}")
        if all(type(token) is int and 0 <= token <= _LAST_ID for token in ids):
            return tuple(ids)
        return tuple(check_whole(f"an id in {name}", token, 0, _LAST_ID) for token in ids)

    count = f"Up to {most:,}" if most < math.inf else f"{least} or more" if least else "Any"
    return Rule(check, f"{count} ids", 1, max)


_SEQUENCE = token_ids(1, MAX_SEQUENCE)


def sequences(most: float = math.inf) -> Rule:
    def check(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
        lists = listed(name, value, "lists of token ids")
        if len(lists) > most:
            raise ValueError(f"{name} has {len(lists)} lists; give at most {most}")
        return tuple(_SEQUENCE(f"{name}[{index}]", ids) for index, ids in enumerate(lists))

    count = f"Up to {most:,} lists" if most < math.inf else "Lists"
    return Rule(check, f"{count} of 1 to {MAX_SEQUENCE} ids", 2, lambda lists: max(map(max, lists)))


def _check_biases(name: str, value: Any) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, not be a {type(value).__name__}")
    checked = {}
    for key, bias in value.items():
        if isinstance(key, str) and _DIGITS.fullmatch(key):  # JSON has no other keys
            key = int(key)
        token = check_whole(f"an id in {name}", key, 0, _LAST_ID)
        if token in checked:
            raise ValueError(f"{name} has the id {token} twice")
        if _unboxed(bias) is False or (isinstance(_unboxed(bias), float) and bias == -math.inf):
            checked[token] = -math.inf
        else:
            checked[token] = check_real(f"{name}[{token}]", bias, -FLOAT32_MAX, FLOAT32_MAX)
    return checked or None


biases = Rule(_check_biases, "From id to a finite number, `-inf` or False", 0, max)
