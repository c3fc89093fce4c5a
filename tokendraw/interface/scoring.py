"""What a backend does for `score` and `score_hidden`. No operation has a gradient of its own.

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


class Lists(NamedTuple):
    """Some ids for each row: `ids[starts[row] : starts[row + 1]]`."""

    ids: Tensor  # int32
    starts: Tensor  # int64 [rows + 1], from 0


class Tile(NamedTuple):
    """Some rows of logits, and how to read them. An id that a row lacks counts as -inf.

    Attributes:
        logits: [rows, columns], with any strides. Or, with `lists`, a logit for each of its ids.
        temperatures: float32 [rows].
        scale, cap: `shaped(x)` is `scale * x`, and then `cap * tanh(that / cap)` if there is a cap.
        first_id: That of column 0.
        kept: uint8 [rows, ceil(columns / 8)] with adjacent columns, as `SamplingMasks.packed`.
            None keeps all.
        lists: Each row's ids, ascending.
        longest: No list is longer.
    """

    logits: Tensor
    temperatures: Tensor
    scale: float
    cap: float | None
    first_id: int = 0
    kept: Tensor | None = None
    lists: Lists | None = None
    longest: int = 0


class Summary(IntEnum):
    """The columns of what `summarize` returns."""

    PEAK = 0  # the highest logit, before it is shaped
    MASS = 1  # the sum of the weights; NaN if a logit is
    MOMENT = 2  # the sum of weight * level
    FIRST = 3  # the lowest id that has the peak; needed only where T is 0
    AHEAD = 4  # how many logits pass the pivot, or equal it at a lower id


class Reading(NamedTuple):
    """What is known of whole rows, of which a tile may hold only a part."""

    summary: Tensor  # float32 [rows, len(Summary)]
    picks: Tensor  # int64 [rows, picks]: the token, and then other ids, which may repeat
    picked: Tensor  # float32 [rows, picks]: their logits


class ScoreOperations(Protocol):
    """Each gives the same bits on every run, and sums in float32 or wider.

    Tensors are on one device, and are contiguous where nothing else is said.
    """

    def pack(self, lists: Lists, first_id: int, columns: int, out: Tensor) -> None:
        """Set the bits of ascending lists in `out`, a `Tile.kept` that is 0 in their rows."""

    def pick(self, tile: Tile, ids: Tensor) -> Tensor:
        """float32 [rows, picks]: the logits of any int64 ids [rows, picks]."""

    def summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        """float32 [rows, len(Summary)].

        Args:
            pivots: float32 [rows, 2]: a logit and its id, which may lie outside the tile.
            maxima: float32 [rows, ceil(columns / 64)], to fill with each group's highest logit.
                It never comes with `lists`.
        """

    def finish(
        self, reading: Reading, temperatures: Tensor, scale: float, cap: float | None, ids: int
    ) -> tuple[Tensor, Tensor]:
        """The picks' logprobs and the rows' entropies, as `score` defines them for so many ids."""

    def differentiate(
        self,
        tile: Tile,
        reading: Reading,
        to_logprobs: Tensor,
        to_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        """Write the gradient of the tile's logits, given those of what `finish` returned.

        `out` has their shape, and adjacent columns. It may be the logits themselves.
        """

    def kept_logits(
        self, hidden: Tensor, head: Tensor, bias: Tensor | None, lists: Lists, out: Tensor
    ) -> None:
        """Write `hidden[row] @ head[id] + bias[id]` for each listed id; 0 for one outside the head.

        The bias and `out` have the dtype of `hidden`, to which the head is rounded as it is read.
        """

    def transpose(self, lists: Lists, factors: Tensor, ids: int) -> tuple[Lists, Tensor]:
        """For each id below `ids`, the rows that list it, ascending; and the factors in that order.

        Negative ids come before the first list, so that its start need not be 0.
        """

    def weighted_sums(
        self,
        table: Tensor,
        dtype: torch.dtype,
        lists: Lists,
        factors: Tensor,
        out: Tensor,
        add: bool,
    ) -> None:
        """Write or add to `out[row]` the sum of `factor * table[id]` over that row's list.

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
    levels = torch.where(gaps < 0, gaps / temperatures, 0)
    return levels.masked_fill_(logits == -math.inf, -math.inf)


def padded(tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    """A tile's lists as rectangles of logits and of ids, and each id's flat place in those."""
    assert tile.lists is not None
    (ids, starts), rows, width = tile.lists, len(tile.temperatures), tile.longest
    moves = torch.arange(0, rows * width, width, device=ids.device) - starts[:-1]
    places = moves.repeat_interleave(starts.diff(), output_size=len(ids))
    places += torch.arange(len(ids), device=ids.device)
    logits, ids = (
        values.new_full((rows * width,), filler).index_copy_(0, places, values).view(rows, width)
        for values, filler in ((tile.logits, -math.inf), (ids, 2**31 - 1))
    )
    return logits, ids, places


def runs(starts: np.ndarray, most_rows: int, most_entries: int) -> Iterator[slice]:
    """Successive rows of a ragged array, within both limits unless one row alone passes them."""
    first, rows = 0, len(starts) - 1
    while first < rows:
        fitting = int(starts.searchsorted(starts[first] + most_entries, "right")) - 1
        stop = min(max(fitting, first + 1), first + most_rows)
        yield slice(first, stop)
        first = stop
