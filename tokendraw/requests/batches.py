"""A table's batches, and how they keep in step with it."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import PADDING_SLOT, ROW_OPTIONS, Batch, check_row_option
from ..interface.config import SamplerConfig
from ..interface.drafts import Drafts
from ..interface.gate import pass_batch
from ..interface.memory import ADDRESSED
from ..interface.upload import upload, uploaded

ByRow = tuple[Tensor | None, ...]  # in the order of ROW_OPTIONS

_LOST_SLOT = -2  # out of range, so that the row is INVALID
_SHARED_SETTINGS = ("vocab_size", "order", "logprobs_mode")  # the others change no answer
_shared = attrgetter(*_SHARED_SETTINGS)


class Changes:
    """When each slot last changed, by a clock that counts a table's admissions and commits.

    The host sees no replay of a graph. A batch that one has left behind is caught by its commit.
    `config` is the table's, without a key that a pickle would store.
    """

    def __init__(self, config: SamplerConfig, steps: Tensor) -> None:
        self.now, self.steps = 0, steps
        self.admitted = np.zeros(config.max_requests + 1, np.int64)
        self.committed = np.zeros(config.max_requests + 1, np.int64)
        self.config = replace(config, features=(), watermark=None) if config.watermark else config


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
        self.packed = uploaded(values, device := changes.steps.device)
        self._address = self.packed.data_ptr() if device.type in ADDRESSED else None
        self.slots, self._index, self.entry_tickets, *self.layout = self._parts()
        self.gathered = changes.steps.index_select(0, self._index)
        self.steps, self.entry_steps = self.gathered.split_with_sizes(sizes[1:3])
        if self.layout:
            self.steps.add_(self.layout[1])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle gives each part memory of its own. The batch holds these very tensors."""
        vars(self).update(state)
        vars(self).pop("commit_slots", None)
        parts = self.slots, self._index, self.entry_tickets, *self.layout
        for part, place in (
            *zip(parts, self._parts(), strict=True),
            (self.steps, self.gathered[: self.sizes[1]]),
            (self.entry_steps, self.gathered[self.sizes[1] :]),
        ):
            part.data = place
        self._address = self.packed.data_ptr() if self.packed.device.type in ADDRESSED else None

    def _parts(self) -> tuple[Tensor, ...]:
        rows, _, entries, *rest = self.sizes
        return self.packed.split_with_sizes((rows, rows + entries, *rest))

    @cached_property
    def commit_slots(self) -> tuple[Tensor, ...]:
        """`row_slots` and `entry_slots`. Views are slow to make, and only a commit needs these."""
        return self._index.split_with_sizes(self.sizes[1:3])

    @property
    def host_entries(self) -> np.ndarray:
        start = 2 * self.sizes[0]
        return self.values[start : start + self.sizes[2]]

    def check_memory(self) -> None:
        """The batch hands out parts of both tensors, so their memory may have been taken away."""
        if self._address is None:
            return
        packed, gathered = self.packed, self.gathered
        if (
            packed.untyped_storage().nbytes() < packed.nbytes
            or gathered.untyped_storage().nbytes() < gathered.nbytes
        ):
            raise ValueError("the batch has had the storage of a tensor freed or shrunk")
        if (
            packed.data_ptr() != self._address
        ):  # moved, perhaps without the slots that kernels trust
            torch.inference_mode()(upload)(packed, self.values)
            self._address = packed.data_ptr()

    def fill(self, values: np.ndarray) -> None:
        if self.gathered.is_inference() and not torch.is_inference_mode_enabled():
            torch.inference_mode()(self.fill)(values)
            return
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
        changed = np.maximum(changes.admitted.take(row_slots), changes.committed.take(row_slots))
        if ((changed > self.checked) & (self.values[:rows] != PADDING_SLOT)).any():
            self.check_memory()
            values = self.values.copy()
            values[:rows][changes.admitted.take(row_slots) > self.filled] = _LOST_SLOT
            self.fill(values)
        self.checked = changes.now


@dataclass(frozen=True, kw_only=True, eq=False)
class TableBatch(Batch):
    """A batch that remembers which requests it was made for."""

    _rows: Rows | None = None  # a pickle from release 0.1.0 has none

    def _agree(self, config: SamplerConfig) -> None:
        if (rows := self._rows) is None:
            return
        changes = rows.changes
        if config is not changes.config and _shared(config) != _shared(changes.config):
            raise ValueError(
                "the batch's table and the sampler were made with different configs; "
                f"they must have the same {', '.join(_SHARED_SETTINGS)}"
            )
        if rows.checked != changes.now:
            rows.catch_up()


def new_batch(
    rows: Rows, by_slot: dict[str, Any], by_row: ByRow, drafts: Tensor | None, processors: object
) -> TableBatch:
    # Checking the table's own tensors would take longer than all the rest.
    batch = object.__new__(TableBatch)
    fields = vars(batch)
    fields.update(by_slot, _rows=rows, slots=rows.slots, steps=rows.steps, processors=processors)
    if drafts is not None:
        owners, depths, first_rows, counts = rows.layout
        fields["drafts"] = tentative = object.__new__(Drafts)
        vars(tentative).update(tokens=drafts, owners=owners, depths=depths)
        if rows.sizes[-1]:
            vars(tentative).update(first_rows=first_rows, counts=counts)
    for name, tensor in zip(ROW_OPTIONS, by_row, strict=True):
        if tensor is not None:
            check_row_option(name, tensor, rows.sizes[0], rows.packed.device)
            fields[name] = tensor
    return batch


def refill(
    out: Batch,
    rows: Rows,
    values: np.ndarray,
    sizes: list[int],
    by_row: ByRow,
    drafts: Tensor | None,
    processors: object,
) -> Batch:
    if (
        by_row[0] is not out.grammar_mask
        or by_row[1] is not out.forced_tokens
        or by_row[2] is not out.watermark_skip
        or drafts is not (out.drafts and out.drafts.tokens)
    ):
        raise ValueError("out was made with other tensors; pass the same ones, filled in anew")
    if rows.sizes != sizes:
        raise ValueError(f"out has {rows.sizes[0]} rows, not these {sizes[0]}; pad with slot -1")
    if rows.layout or out.steps is not rows.steps:  # else only the rows' own views are written to
        pass_batch(out)
    before = rows.values, rows.filled, rows.checked, out.processors
    try:
        rows.fill(values)
        if out.steps is not rows.steps:  # `dataclasses.replace` has given it its own
            out.steps.copy_(rows.steps)
        rows.filled = rows.checked = rows.changes.now
        vars(out)["processors"] = processors
        return out
    except BaseException:
        values, rows.filled, rows.checked, vars(out)["processors"] = before
        rows.fill(values)
        raise
