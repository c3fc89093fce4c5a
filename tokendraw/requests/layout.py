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
    requests: int, width: int, draft_counts: Sequence[int] | None, ahead: int | None
) -> Layout:
    """One row for each request at depth `ahead`, or else a run of rows for each, to verify."""
    if ahead is not None:
        if draft_counts is not None:
            raise ValueError("give draft_counts to verify drafts or ahead to draw one, not both")
        depths = np.full(requests, check_integer("ahead", ahead, 0, width))
        none = np.zeros(0, np.int64)
        return Layout(np.arange(requests), depths, none, none)
    if draft_counts is None:
        counts = np.full(requests, width)
    elif len(draft_counts) != requests:
        raise ValueError(f"draft_counts has {len(draft_counts)} values for {requests} slots")
    else:
        counts = np.array([check_integer("a draft count", n, 0, width) for n in draft_counts])
    first_rows = np.cumsum(counts + 1) - counts - 1
    owners = np.repeat(np.arange(requests), counts + 1)
    return Layout(owners, np.arange(len(owners)) - first_rows[owners], first_rows, counts)
