"""The rows that the stages work on at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.limits import MAX_SEQUENCE
from ...interface.options import RowOptions, row_options
from ...interface.rows import RowSettings
from ...interface.state import RequestState
from .needs import Needs, read_needs
from .radix import BINS


@dataclass(frozen=True, kw_only=True, eq=False)
class Chunk:
    """Consecutive rows of a batch.

    Attributes:
        rows: Where they lie in the batch.
        settings: Their settings, on the device, each of shape [rows, 1].
        needs: What the whole batch asks for. It may decide how much work is done, never a token.
        options: Their settings for the optional features.
        state: The whole table's, by slot.
        grammar_mask: These rows of the batch's, as is `watermark_skip`.
        memo: Empty at first. A stage may keep there what a later one of this chunk needs.
    """

    rows: slice
    settings: RowSettings
    needs: Needs
    options: RowOptions
    state: RequestState | None = None
    grammar_mask: Tensor | None = None
    watermark_skip: Tensor | None = None
    memo: dict[str, Any] = field(default_factory=dict)


def row_cost(vocab_size: int, needs: Needs) -> int:
    """About how many elements one row has in the widest tensor that is made for it."""
    return max(vocab_size, needs.history, needs.sequences * MAX_SEQUENCE)


def split_rows(batch: Batch, config: SamplerConfig, budget: int) -> Iterator[Chunk]:
    """Chunks whose rows cost at most `budget` together, or else are one row."""
    if not (count := len(batch.slots)):
        return
    settings, options = row_options(batch, config)
    needs = read_needs(settings, options, config)
    size = max(1, budget // max(row_cost(config.vocab_size, needs), BINS))
    for start in range(0, count, size):
        rows = slice(start, min(start + size, count))
        yield Chunk(
            rows=rows,
            settings=RowSettings(*(column[rows] for column in settings)),
            needs=needs,
            options=RowOptions._make(_part(column, rows) for column in options),
            state=batch.state,
            grammar_mask=_part(batch.grammar_mask, rows),
            watermark_skip=_part(batch.watermark_skip, rows),
        )


def _part(by_row: Tensor | None, rows: slice) -> Tensor | None:
    return None if by_row is None else by_row[rows]
