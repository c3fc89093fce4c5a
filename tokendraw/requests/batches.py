"""A table's batches, and how they keep in step with it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import Batch
from ..interface.config import SamplerConfig
from ..interface.upload import upload, uploaded

_LOST_SLOT = -2  # out of range, so that the row is INVALID
_SHARED_SETTINGS = ("vocab_size", "order", "logprobs_mode")  # the others change no answer


class Changes:
    """When each slot last changed, by a clock that counts a table's admissions and commits.

    The host sees no replay of a graph. A batch that one has left behind is caught by its commit.
    """

    def __init__(self, config: SamplerConfig, steps: Tensor) -> None:
        self.now, self.steps = 0, steps
        self.admitted = np.zeros(config.max_requests + 1, np.int64)
        self.committed = np.zeros(config.max_requests + 1, np.int64)
        self.settings = tuple(getattr(config, name) for name in _SHARED_SETTINGS)


class Rows:
    """The tensors that tell which requests a batch is for. See `Commit` and `Drafts` for them.

    Attributes:
        values: What `packed` holds, on the host.
        packed: int64, so that one copy fills `slots`, `row_slots`, `entry_slots`, `entry_tickets`
            and the drafts' `layout`, which are its parts, of these `sizes`.
        gathered: int64: `steps`, and then `entry_steps`.
        filled: The time by `changes` at which the batch got its requests.
        checked: The last at which it was known to agree with the table.
    """

    def __init__(self, changes: Changes, values: np.ndarray, sizes: list[int]) -> None:
        self.changes, self.values, self.sizes = changes, values, sizes
        self.filled = self.checked = changes.now
        self.packed = uploaded(values, changes.steps.device)
        parts = self.packed.split_with_sizes(sizes)
        self.slots, self.row_slots, self.entry_slots, self.entry_tickets, *self.layout = parts
        self._index = self.packed[sizes[0] : sum(sizes[:3])]
        self.gathered = changes.steps.index_select(0, self._index)
        self.steps, self.entry_steps = self.gathered.split_with_sizes(sizes[1:3])
        if self.layout:
            self.steps.add_(self.layout[1])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle gives each part memory of its own. The batch holds these very tensors."""
        vars(self).update(state)
        parts = self.slots, self.row_slots, self.entry_slots, self.entry_tickets, *self.layout
        with torch.inference_mode(self.packed.is_inference()):
            for part, place in zip(
                (*parts, self._index, self.steps, self.entry_steps),
                (
                    *self.packed.split_with_sizes(self.sizes),
                    self.packed[self.sizes[0] : sum(self.sizes[:3])],
                    *self.gathered.split_with_sizes(self.sizes[1:3]),
                ),
                strict=True,
            ):
                part.data = place

    @property
    def host_entries(self) -> np.ndarray:
        start = 2 * self.sizes[0]
        return self.values[start : start + self.sizes[2]]

    def fill(self, values: np.ndarray) -> None:
        if self.gathered.is_inference() and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return self.fill(values)
        self.values = values
        upload(self.packed, values)
        torch.index_select(self.changes.steps, 0, self._index, out=self.gathered)
        if self.layout:
            self.steps.add_(self.layout[1])

    def catch_up(self) -> None:
        """Take in what other batches have committed, and fail the rows whose slot was reused."""
        changes, rows = self.changes, self.sizes[0]
        if self.packed.is_cuda and torch.cuda.is_current_stream_capturing():
            return  # each replay would do it again
        row_slots = self.values[rows : 2 * rows]
        lost = changes.admitted.take(row_slots) > self.filled
        moved = (changes.committed.take(row_slots) > self.checked) & (self.values[:rows] >= 0)
        if (lost & (self.values[:rows] >= 0)).any() or moved.any():
            values = self.values.copy()
            values[:rows][lost] = _LOST_SLOT
            before = self.values
            try:
                self.fill(values)
            except BaseException:
                self.values = before  # so that the next call does it again
                raise
        self.checked = changes.now


@dataclass(frozen=True, kw_only=True, eq=False)
class TableBatch(Batch):
    """A batch that remembers which requests it was made for."""

    rows: Rows | None = None  # a pickle from release 0.1.0 has none

    def _agree(self, config: SamplerConfig) -> None:
        if (rows := self.rows) is None:
            return
        changes = rows.changes
        if changes.settings != (config.vocab_size, config.order, config.logprobs_mode):
            raise ValueError(
                "the batch's table and the sampler were made with different configs; "
                f"they must have the same {', '.join(_SHARED_SETTINGS)}"
            )
        if rows.checked != changes.now:
            rows.catch_up()
