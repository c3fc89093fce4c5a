"""What a backend does for `score` and `score_hidden`: four operations, none with a gradient.

A token's level is `(shaped(logit) - shaped(peak)) / T`, and its weight is `exp(level)`. A logit
that equals the peak has level 0, even if it is +inf or T is 0. A logit of -inf has no weight.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

LEAST_LEVEL = -1e4  # it has no weight, and unlike -inf can be multiplied by 0


class Tile(NamedTuple):
    """Some rows of logits, and how to read them.

    Attributes:
        logits: [rows, columns], with any strides.
        kept: uint8 [rows, ceil(columns / 8)] with adjacent columns, as `SamplingMasks.packed`.
            A logit whose bit is clear counts as -inf. None keeps all.
        temperatures: float32 [rows], contiguous.
        scale, cap: `shaped(x)` is `scale * x`, and then `cap * tanh(that / cap)` if there is a cap.
    """

    logits: Tensor
    kept: Tensor | None
    temperatures: Tensor
    scale: float
    cap: float | None


class Summary(IntEnum):
    """The columns of what `summarize` returns."""

    PEAK = 0  # the highest logit, before it is shaped
    MASS = 1  # the sum of the weights; NaN if a logit is
    MOMENT = 2  # the sum of weight * level
    FIRST = 3  # the first column that holds the peak; needed only where T is 0
    AHEAD = 4  # how many logits pass the pivot, or equal it in an earlier column


class ScoreOperations(Protocol):
    """Each gives the same bits on every run, and sums in float32 or wider.

    Tensors are on one device, and are contiguous where nothing else is said.
    """

    def summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        """float32 [rows, len(Summary)].

        Args:
            pivots: float32 [rows, 2]: a logit and its column, which may lie outside the tile.
            maxima: float32 [rows, ceil(columns / 64)], to fill with each group's highest logit.
        """

    def differentiate(
        self,
        tile: Tile,
        terms: Tensor,
        columns: Tensor,
        picked: Tensor,
        upstream: Tensor,
        out: Tensor,
    ) -> None:
        """Write the logits' gradient to `out`, which has adjacent columns and may be the logits.

        A level's gradient is `u - weight * (a + b * level)`, where u is the sum of the `upstream`
        entries that name its column. Where that is 0, so is the logit's.

        Args:
            terms: float32 [rows, 3]: the peak, a and b.
            columns: int64 [rows, picks]. They may repeat, or lie outside the tile.
            picked, upstream: float32 [rows, picks]: those columns' logits, and their shares of u.
        """

    def kept_logits(self, hidden: Tensor, head: Tensor, ids: Tensor, starts: Tensor) -> Tensor:
        """float32 [len(ids)]: `hidden[row] @ head[id]` for `ids[starts[row] : starts[row + 1]]`.

        The head is rounded to the dtype of `hidden` as it is read. An id outside it gives 0.
        `ids` are int32, and `starts` int64.
        """

    def weighted_sums(
        self,
        table: Tensor,
        dtype: torch.dtype,
        ids: Tensor,
        factors: Tensor,
        starts: Tensor,
        out: Tensor,
        add: bool,
    ) -> None:
        """Write or add to `out[row]` the sum of `factor * table[id]` over that row's run of `ids`.

        The table is rounded to `dtype` as it is read. An id outside it, or with a factor of 0, is
        left out.
        """


def shaped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is not None:
        return (logits * (scale / cap)).tanh_().mul_(cap)
    return logits if scale == 1 else logits * scale


def levels_of(
    logits: Tensor, peaks: Tensor, temperatures: Tensor, scale: float, cap: float | None
) -> Tensor:
    """A new tensor. The peaks and the temperatures broadcast to the logits. NaN gets level 0."""
    gaps = shaped(logits, scale, cap) - shaped(peaks, scale, cap)
    return torch.where(gaps < 0, gaps / temperatures, 0).masked_fill_(
        logits == -math.inf, -math.inf
    )


def runs(starts: np.ndarray, most_rows: int, most_entries: int) -> Iterator[slice]:
    """Successive rows of a ragged array, within both limits unless one row alone passes them."""
    first, rows = 0, len(starts) - 1
    while first < rows:
        fitting = int(np.searchsorted(starts, starts[first] + most_entries, "right")) - 1
        stop = min(max(fitting, first + 1), first + most_rows)
        yield slice(first, stop)
        first = stop
