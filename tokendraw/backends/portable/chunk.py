"""The rows that the stages work on at a time, and what the host knows about their settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...interface.rows import RowSettings
from .scores import is_greedy


class Needs(NamedTuple):
    """The work that at least one row of a batch asks for. Greedy rows ask for none."""

    noise: bool
    min_p: bool
    top_k: bool
    top_p: bool
    candidates: int  # the highest top_k among the rows that use top-k or top-p


@dataclass(frozen=True, kw_only=True, eq=False)
class Chunk:
    """Consecutive rows of a batch. A later feature adds a field here, and no stage changes.

    Attributes:
        rows: Where they lie in the batch.
        settings: Their settings, on the device, each of shape [rows, 1].
        needs: What the whole batch asks for. It may decide how much work is done, never a token.
    """

    rows: slice
    settings: RowSettings
    needs: Needs


def split_rows(settings: RowSettings, vocab_size: int, size: int) -> Iterator[Chunk]:
    """Chunks of at most `size` rows, at the cost of one read of five integers from the device."""
    if count := len(settings.step):
        needs = _read_needs(settings, vocab_size)
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            part = RowSettings(*(column[rows] for column in settings))
            yield Chunk(rows=rows, settings=part, needs=needs)


def _read_needs(settings: RowSettings, vocab_size: int) -> Needs:
    top_k, top_p = settings.top_k < vocab_size, settings.top_p < 1
    draws = ~(is_greedy(settings) | settings.padding | settings.invalid)
    columns = (draws, settings.min_p > 0, top_k, top_p, settings.top_k * (top_k | top_p))
    by_row = torch.cat([column.int() for column in columns], 1) * draws
    return Needs(*by_row.amax(0).tolist())
