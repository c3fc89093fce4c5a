"""One request's settings, and the rules for their values."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from .limits import FLOAT32_MAX, MAX_COUNTER


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request draws its tokens. A bad value raises `ValueError`.

    Attributes:
        temperature: 0 is greedy.
        top_k: Keep the k likeliest tokens. None, 0 and -1 mean off.
        top_p: Keep the likeliest tokens until their mass reaches this share. 1 means off.
        min_p: Keep the tokens at least this many times as likely as the first. 0 means off.
        seed: From -2**63 to 2**64 - 1. With None, one is drawn from torch's generator.
        sample_index: Tells apart several samples of one seed.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    sample_index: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            checked = check_setting(field.name, value)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, checked)


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int, or raise `ValueError` unless it is one from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name}={value!r} is not valid; give an integer from {low} to {high}")
    return int(value)


def _real(high: float, default: float) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if value is None:
            return default
        if isinstance(value, Real) and not isinstance(value, bool):
            # NumPy's narrow floats would overflow when compared with `high`.
            number = int(value) if isinstance(value, Integral) else float(value)
            if 0 <= number <= high:  # false for NaN too
                return float(number)
        raise ValueError(f"{name}={value!r} is not valid; give a number from 0 to {high:.3g}")

    return check


def _top_k(name: str, value: Any) -> int:
    return 0 if value is None else check_integer(name, value, -1, 2**63 - 1)


def _seed(name: str, value: Any) -> int | None:
    return None if value is None else check_integer(name, value, -(2**63), 2**64 - 1)


def _counter(name: str, value: Any) -> int:
    return check_integer(name, value, 0, MAX_COUNTER)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "temperature": _real(FLOAT32_MAX, default=1.0),
    "top_k": _top_k,
    "top_p": _real(1.0, default=1.0),
    "min_p": _real(1.0, default=0.0),
    "seed": _seed,
    "sample_index": _counter,
    "step": _counter,
}


def check_setting(name: str, value: Any, label: str | None = None) -> Any:
    """Return a setting as a plain number, or raise `ValueError` with its value and range."""
    return _CHECKS[name](label or name, value)


def seed_words(seed: int) -> tuple[int, int]:
    """The low and high halves of a seed modulo 2**64, each as a signed 32-bit integer."""
    low, high = seed % 2**32, seed // 2**32
    return (low + 2**31) % 2**32 - 2**31, (high + 2**31) % 2**32 - 2**31
