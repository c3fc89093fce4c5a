"""The settings of a Gumbel-max watermark."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING

from . import checks
from .limits import MAX_COUNTER, MAX_MATCH

if TYPE_CHECKING:
    from torch import Tensor

SCOPES = ("none", "single_turn", "all")


@dataclass(frozen=True, kw_only=True)
class Watermark:
    """A keyed mark in the noise, compatible with vLLM's `philox4x32-10-v1`.

    Attributes:
        key: From 0 to 2**64 - 1. It shows in no repr and no error.
        context_width: How many of the latest output tokens the noise depends on.
        alpha: None uses the key itself. A number uses two keys derived from it, the second one
            at this share of the positions.
        deduplicate_contexts: Where an earlier use of a context leaves a position unmarked: in the
            output ("single_turn"), in the prompt too ("all"), or nowhere ("none").
        max_history: How many positions back to look for such a use. None has no limit.
        float64: Score marked rows in float64. A device that has none refuses it.
        prf: Replaces Philox: `prf(key, contexts [rows, width], tokens [rows, n])` gives float32
            uniforms [rows, n] between 0 and 1. `key` is int32 [rows, 2], low half first.
    """

    key: int = field(repr=False)
    context_width: int = 4
    alpha: float | None = None
    deduplicate_contexts: str = "single_turn"
    max_history: int | None = 8192
    float64: bool = False
    prf: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        key = self.key
        if isinstance(key, bool) or not isinstance(key, Integral) or not 0 <= int(key) < 2**64:
            raise ValueError(
                "the watermark's key is not valid; give an integer from 0 to 2**64 - 1"
            )
        values = vars(self)
        values["key"] = int(key)
        values["context_width"] = checks.check_integer(
            "context_width", self.context_width, 1, MAX_MATCH
        )
        checks.check_choice("deduplicate_contexts", self.deduplicate_contexts, SCOPES)
        checks.flag("float64", self.float64)
        optional = {
            "alpha": checks.real(0, 1),
            "max_history": checks.integer(1, MAX_COUNTER),
            "prf": checks.function,
        }
        for name, check in optional.items():
            if values[name] is not None:
                values[name] = check(name, values[name])


def keys_in_use(watermark: Watermark) -> tuple[int, int]:
    """The first key and the second, which `alpha` chooses between."""
    if watermark.alpha is None:
        return watermark.key, watermark.key
    first, second = (
        int.from_bytes(hashlib.sha256(label + watermark.key.to_bytes(8, "big")).digest()[:8], "big")
        for label in (b"key_a", b"key_b")
    )
    return first, second
