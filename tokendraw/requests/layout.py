"""Works out, on the host, which row of a batch stands for what."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..interface.checks import check_integer


class Layout(NamedTuple):
    """By row, its request and its depth among that request's drafts; by request, its rows."""

    owners: np.ndarray
    depths: np.ndarray
    first_rows: np.ndarray
    counts: np.ndarray


def draft_layout(
    requests: int, width: int, draft_counts: Sequence[int] | np.ndarray | None, ahead: int | None
) -> Layout:
    """One row for each request at depth `ahead`, or else a run of rows for each, to verify."""
    if ahead is not None:
        if draft_counts is not None:
            raise ValueError("give draft_counts to verify drafts or ahead to draw one, not both")
        depths = np.full(requests, check_integer("ahead", ahead, 0, width))
        none = np.zeros(0, np.int64)
        return Layout(np.arange(requests), depths, none, none)
    counts = np.full(requests, width) if draft_counts is None else _counts(draft_counts, width)
    if len(counts) != requests:
        raise ValueError(f"draft_counts has {len(counts)} values for {requests} slots")
    rows_each = counts + 1
    first_rows, owners = rows_each.cumsum() - rows_each, np.arange(requests).repeat(rows_each)
    return Layout(owners, np.arange(len(owners)) - first_rows.take(owners), first_rows, counts)


def _counts(given: Sequence[int] | np.ndarray, width: int) -> np.ndarray:
    if isinstance(given, np.ndarray):
        plain = given.ndim == 1 and given.dtype.kind in "iu"
    else:
        plain = set(map(type, given)) == {int} and 0 <= min(given) <= max(given) <= width
    if plain and len(given):
        counts = np.asarray(given, np.int64)
        wrapped = counts.view(np.uint64)  # negative counts become the highest
        if wrapped.item(wrapped.argmax()) <= width:
            return counts
    return np.array([check_integer("a draft count", n, 0, width) for n in given], np.int64)
