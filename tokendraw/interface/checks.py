"""Rules for values given on the host. Each returns its value in plain form, or raises."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from .limits import FLOAT32_MAX, MAX_SEQUENCE, MAX_VOCAB_SIZE

Check = Callable[[str, Any], Any]  # takes the name to report, and the value


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int, or raise `ValueError` unless it is one from `low` to `high`."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name}={value!r} is not valid; give an integer from {low} to {high}")
    return int(value)


def check_real(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        # NumPy's narrow floats would overflow when compared with the bounds.
        number = int(value) if isinstance(value, Integral) else float(value)
        if low <= number <= high:  # false for NaN too
            return float(number)
    raise ValueError(f"{name}={value!r} is not valid; give a number from {low:.3g} to {high:.3g}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not valid; give one of {tuple(choices)}")
    return value


def integer(low: int, high: int) -> Check:
    return lambda name, value: check_integer(name, value, low, high)


def real(low: float, high: float) -> Check:
    return lambda name, value: check_real(name, value, low, high)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):  # the value stays out, as it may be a misplaced watermark key
        raise ValueError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise ValueError(f"{name}={value!r} is not valid; give a callable")
    return value


def _listed(name: str, values: Any, of: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list of {of}, not {type(values).__name__}")
    return list(values)


def token_ids(least: int = 0, most: float = math.inf) -> Check:
    def check(name: str, value: Any) -> tuple[int, ...]:
        ids = _listed(name, value, "token ids")
        if not least <= len(ids) <= most:
            wanted = f"at least {least}" if len(ids) < least else f"at most {most}"
            raise ValueError(f"{name} has {len(ids)} ids; give {wanted}")
        label = f"an id in {name}"
        return tuple(check_integer(label, token, 0, MAX_VOCAB_SIZE - 1) for token in ids)

    return check


def sequences(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    check = token_ids(1, MAX_SEQUENCE)
    listed = _listed(name, value, "lists of token ids")
    return tuple(check(f"{name}[{index}]", ids) for index, ids in enumerate(listed))


def biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, not be a {type(value).__name__}")
    ids = token_ids()(name, list(value))
    return {
        token: check_real(f"{name}[{token}]", bias, -FLOAT32_MAX, FLOAT32_MAX)
        for token, bias in zip(ids, value.values(), strict=True)
    }
