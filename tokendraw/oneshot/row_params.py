"""Reads the optional features' settings, given for all rows or for each, into requests."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..interface.checks import is_list, listed
from ..interface.params import SETTINGS, SamplingParams

# How deeply one row's value nests lists.
_DEPTHS = {"prompt_ids": 1, "output_ids": 1} | {name: s.rule.depth for name, s in SETTINGS.items()}


def _read(name: str, value: Any, levels: int) -> tuple[Any, int]:
    """`value` in a form that every row can read, as an iterator is not; and how deeply it nests."""
    if isinstance(value, Tensor | np.ndarray) and value.dtype != object:
        return value, value.ndim
    # transformers' LogitsProcessorList is a list, and yet one processor.
    if not levels or callable(value) or not is_list(value):
        return value, 0
    items = value if isinstance(value, list | tuple) else listed(name, value, "values")
    if items and type(items[0]) is int:  # a prompt is long
        return items, 1
    read = [_read(name, item, levels - 1) for item in items]
    return [item for item, _ in read], 1 + max((depth for _, depth in read), default=0)


def _for_each_row(name: str, value: Any, rows: int) -> tuple[Any, bool]:
    """The value, and whether it has an entry for each row: if it nests deeper than one row's."""
    own_depth = _DEPTHS.get(name, 0)
    value, depth = _read(name, value, own_depth + 1)
    if depth <= own_depth and not (isinstance(value, list) and _all_rows_off(value, own_depth)):
        return value, False
    if len(value) != rows:
        raise ValueError(f"{name} has {len(value)} values, but logits have {rows} rows")
    return listed(name, value, "values"), True


def _all_rows_off(items: list[Any], own_depth: int) -> bool:
    """Such as [None, None], which shows no depth, and which one row's value cannot be."""
    return bool(items) and all(
        item is None or (own_depth == 2 and is_list(item) and not len(item)) for item in items
    )


def by_row(name: str, value: Any, rows: int) -> list[Any]:
    if type(value) is list and value and type(value[0]) is int:  # one row's ids
        return [value] * rows
    value, each = _for_each_row(name, value, rows)
    return value if each else [value] * rows


def row_params(settings: Mapping[str, Any], rows: int) -> list[SamplingParams]:
    read = {name: _for_each_row(name, value, rows) for name, value in settings.items()}
    shared = {name: value for name, (value, each) in read.items() if not each}
    columns = {name: value for name, (value, each) in read.items() if each}
    if not columns:
        return [SamplingParams(**shared)] * rows
    return [
        SamplingParams(**shared, **{name: column[row] for name, column in columns.items()})
        for row in range(rows)
    ]
