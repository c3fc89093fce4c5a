"""Logprobs as plain Python values that strict JSON can hold."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .logprobs import Logprobs

LOWEST_LOGPROB = -9999.0  # JSON has no -inf, and OpenAI's and vLLM's answers use this for it


def logprob_rows(logprobs: Logprobs) -> list[dict[str, Any] | None]:
    """A dict of the record's fields for each row, or None for a row that holds nothing."""
    names = ["chosen", "rank", "top_ids", "top", "named"]
    names += [] if logprobs.entropy is None else ["entropy"]
    columns = [getattr(logprobs, name).tolist() for name in names]
    return [_plain(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def _plain(row: dict[str, Any]) -> dict[str, Any] | None:
    if math.isnan(row["chosen"]):
        return None
    row["top_ids"] = [token for token in row["top_ids"] if token >= 0]
    row["top"] = list(map(_finite, row["top"][: len(row["top_ids"])]))
    row["named"] = list(map(_finite, row["named"]))
    return row | {name: _finite(row[name]) for name in ("chosen", "entropy") if name in row}


def _finite(value: float) -> float | None:
    return None if math.isnan(value) else max(value, LOWEST_LOGPROB)
