"""Reads the optional features' settings, given for all rows or for each, into requests."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..interface.params import DEFAULTS, SamplingParams

# How deeply one row's value nests lists, where that is not zero.
_DEPTHS = {
    "banned_sequences": 2,
    **{name: 1 for name in (*DEFAULTS, "prompt_ids", "output_ids") if name.endswith("_ids")},
}


def _depth(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim
    if isinstance(value, str | bytes | Mapping) or not isinstance(
        value, Sequence | set | frozenset
    ):
        return 0
    first = next(iter(value), None)
    return 1 if isinstance(first, int) else 1 + max(map(_depth, value), default=0)


def by_row(name: str, value: Any, rows: int) -> list[Any]:
    """One value a row. `value` holds one for each if it nests deeper than a single one does."""
    if _depth(value) <= _DEPTHS.get(name, 0):
        return [value.item() if getattr(value, "ndim", None) == 0 else value] * rows
    if len(value) != rows:
        raise ValueError(f"{name} has {len(value)} values, but logits have {rows} rows")
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else list(value)


def row_params(settings: Mapping[str, Any], rows: int) -> list[SamplingParams]:
    columns = {name: by_row(name, value, rows) for name, value in settings.items()}
    return [
        SamplingParams(**{name: column[row] for name, column in columns.items()})
        for row in range(rows)
    ]
