"""Keeps each running request's settings, step and history on the device."""

import pickle
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import wraps
from multiprocessing.reduction import ForkingPickler
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import Batch
from ..interface.call import outside_graph
from ..interface.commit import Commit, GuardedCommit, commit_with_torch
from ..interface.config import SamplerConfig
from ..interface.gate import pass_logits, pass_state
from ..interface.params import SamplingParams
from ..interface.result import SampleResult
from ..interface.tensors import check_tensor, concrete_device, leading_size
from ..interface.verification import VerifyResult
from ..registry.operations import operations_backend
from .batches import Changes, Rows, TableBatch, new_batch, refill
from .history import TokenIds, prompt_tokens, real_tokens
from .layout import draft_layout
from .records import Encoder
from .settings import upgraded
from .slots import Slots
from .staging import Staging
from .storage import allocate_settings, allocate_state, copy_slot

_TableBatch = TableBatch  # its name in the pickles of release 0.1.0
_ATTACHED = ("device", "_commit", "_guarded", "_staging", "_encoder", "_batch_fields")
_Given = ParamSpec("_Given")
_Returned = TypeVar("_Returned")


def _uncompiled(method: Callable[_Given, _Returned]) -> Callable[_Given, _Returned]:
    """Like `torch.compiler.disable`, which would cost every user two seconds of imports."""

    @wraps(method)
    def call(*args: _Given.args, **kwargs: _Given.kwargs) -> _Returned:
        # Naming `torch` matters: the compiler passes over a frame with no sign of it, and then
        # traces what that calls.
        if torch.compiler.is_dynamo_compiling():
            return outside_graph(method, *args, **kwargs)
        return method(*args, **kwargs)

    return call


class RequestTable:
    """The state of up to `config.max_requests` requests, each in a slot.

    No method reads from the device, and a method that raises changes nothing. Use a table from
    one thread, on the stream that samples. `backend` is as in `create_sampler`; it only decides
    whose code does the admissions and the commits.
    """

    def __init__(
        self, config: SamplerConfig, device: str | torch.device, *, backend: str | None = None
    ) -> None:
        if not isinstance(config, SamplerConfig):
            raise ValueError(f"config must be a SamplerConfig, not {type(config).__name__}")
        self.config, self._backend, device = config, backend, concrete_device(device)
        self._slots, self._watermark = Slots(config.max_requests), config.watermark
        self._by_slot = allocate_settings(config, device)
        self._state = allocate_state(config, device)
        self._changes = Changes(config, self._by_slot.steps)
        self._attach()

    def _attach(self) -> None:
        """Set up all that belongs to this process, and that a copy makes anew."""
        config, self.device = self.config, self._by_slot.seed.device
        operations = operations_backend(self.device, self._backend, config)
        self._commit = operations.commit or commit_with_torch
        self._guarded = getattr(self._commit, "__module__", "").startswith("tokendraw.")
        self._staging = Staging(config, self._by_slot, self._state, operations._admit)
        self._encoder = Encoder(config, self._watermark)
        self._batch_fields = {**self._by_slot._asdict(), "state": self._state}
        del self._batch_fields["steps"], self._batch_fields["tickets"]

    def __getstate__(self) -> dict[str, Any]:
        # The state comes first: if it refuses, no key has been written.
        own = {name: value for name, value in vars(self).items() if name not in _ATTACHED}
        return {"_state": self._state, **own, "records": self._staging.records}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(upgraded(stored) if "_settings" in stored else stored)
        self._attach()
        for slot, record in vars(self).pop("records").items():
            self._staging.put(slot, record)

    def __copy__(self) -> "RequestTable":
        """A table of its own, as two that shared tensors would spoil each other's requests."""
        shared = (self.config, self._watermark, *self._slots.requests.values())
        return deepcopy(self, {id(value): value for value in shared})

    def __len__(self) -> int:
        return len(self._slots.requests)

    def __contains__(self, slot: object) -> bool:
        return slot in self._slots.requests

    @_uncompiled
    def add(
        self, params: SamplingParams, prompt_ids: TokenIds = (), output_ids: TokenIds = ()
    ) -> int:
        """Admit a request and return its slot. To resume one, pass its output so far as well.

        Raises `ValueError` if the request does not fit the config, and its subclass
        `TableFullError` if no slot is free.
        """
        vocab_size = self.config.vocab_size
        prompt = prompt_tokens("prompt_ids", prompt_ids, vocab_size)
        output = real_tokens("output_ids", output_ids, vocab_size)
        slot, ticket, record = self._encoder.encode(params, prompt, output, self._slots.next_free)
        admitted = self._changes.admitted.item(slot)
        try:
            self._occupy(slot, ticket, params, record)
            return slot
        except BaseException:
            self._slots.release(slot)
            if self._staging.records.pop(slot, None):  # the device has seen nothing of it
                self._changes.admitted[slot] = admitted
            raise

    @_uncompiled
    def fork(self, slot: int, *, sample_index: int) -> int:
        """Copy a request as it stands into a new slot, to go on as another sample."""
        slot = self._slots.occupied(slot)
        params = replace(self._slots.requests[slot], sample_index=sample_index)
        unbiased, none = replace(params, logit_bias=None), np.zeros(0, np.int32)
        child, ticket, record = self._encoder.encode(unbiased, none, none, self._slots.next_free)
        try:
            self._occupy(child, ticket, params, record)
            self._staging.send()
            copy_slot(self._by_slot.steps, self._state, slot, child)
            return child
        except BaseException:
            self._slots.release(child)
            raise

    @_uncompiled
    def remove(self, slot: int) -> None:
        """Free a slot. Batches that were made for its request can no longer affect the table."""
        slot = self._slots.occupied(slot)
        params = self._slots.requests[slot]
        try:
            self._slots.release(slot)
        except BaseException:
            self._slots.take(slot, params)
            raise

    def rotate_watermark_key(self, key: int) -> None:
        """Mark the requests added from now on with another key. Running ones keep theirs."""
        if self._watermark is None:
            raise ValueError("the config has no watermark")
        watermark = replace(self._watermark, key=key)
        self._watermark, self._encoder = watermark, Encoder(self.config, watermark)

    @_uncompiled
    def batch(
        self,
        slots: Sequence[int] | np.ndarray,
        *,
        grammar_mask: Tensor | None = None,
        forced_tokens: Tensor | None = None,
        watermark_skip: Tensor | None = None,
        drafts: Tensor | None = None,
        draft_counts: Sequence[int] | np.ndarray | None = None,
        ahead: int | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """A batch with a row for each of `slots`, at their current steps; -1 gives a padding row.

        Tensors are kept and not copied, so they may be filled in later. See `Batch` for the first
        three, which have an entry for each row.

        Args:
            drafts: int64 [len(slots), width]. For `verify`, each slot then gets a row for each of
                its drafts, and one more.
            draft_counts: How many drafts each slot has, if not `width`.
            ahead: For a drafter: each slot gets one row, after this many of its `drafts`.
            out: An earlier batch of the same shape, made with the same tensors. It is refilled in
                place, so that a CUDA graph that captured it sees the new rows.
        """
        entries = self._slots.entries(slots)
        requests = entries.shape[1]
        if drafts is not None:
            if leading_size("drafts", drafts) != requests:
                raise ValueError(f"drafts has {len(drafts)} rows for {requests} slots")
            _check_drafts(drafts, self.device)
            layout = draft_layout(requests, drafts.shape[1], draft_counts, ahead)
            parts = [*entries[:2].take(layout.owners, 1), entries[2], entries[3], *layout]
            values, sizes = np.concatenate(parts, dtype=np.int64), list(map(len, parts))
        elif draft_counts is not None or ahead is not None:
            raise ValueError("draft_counts and ahead need drafts")
        else:
            values, sizes = entries.ravel(), [requests] * 4
        if sizes[0] > self.config.max_rows:
            raise ValueError(f"{sizes[0]} rows are more than max_rows={self.config.max_rows}")
        by_row = grammar_mask, forced_tokens, watermark_skip
        if self._staging.records:
            self._staging.send()
        processors = None
        if "processors" in self.config.features:
            processors = self._processors(values[: sizes[0]])
        if out is None:
            rows = Rows(self._changes, values, sizes)
            return new_batch(rows, self._batch_fields, by_row, drafts, processors)
        return refill(out, self._rows_of("out", out), values, sizes, by_row, drafts, processors)

    @_uncompiled
    def commit(
        self, batch: Batch, result: SampleResult | VerifyResult, mask: Tensor | None = None
    ) -> None:
        """Advance the batch's requests past the tokens in `result`, and the batch with them.

        Skips the slots that are False in `mask` (bool, one for each slot given to `batch`), that
        failed, that are padding, whose request has been removed, or whose step another batch has
        committed already. Of a slot's repeats, the first one counts.
        """
        rows, drafts = self._rows_of("batch", batch), batch.drafts
        if drafts is not None and drafts.counts is None:
            raise ValueError("a batch that samples ahead cannot be committed; verify its drafts")
        due = SampleResult if drafts is None else VerifyResult
        if not isinstance(result, due):
            raise ValueError(f"result must be a {due.__name__}, not {type(result).__name__}")
        device, by_row, by_entry = self.device, (rows.sizes[0],), (rows.sizes[2],)
        status = _passed("result.status", result.status, torch.int32, by_entry, device)
        counts, depths, shape = None, None, by_entry
        if drafts is not None and isinstance(result, VerifyResult):
            counts = _passed("result.counts", result.counts, torch.int32, by_entry, device)
            depths = _passed("the drafts' depths", drafts.depths, torch.int64, by_row, device)
            shape = by_entry + result.tokens.shape[-1:]  # type: ignore[assignment]
        tokens = _passed("result.tokens", result.tokens, torch.int64, shape, device)
        if mask is not None:
            mask = _passed("mask", mask, torch.bool, by_entry, device)
        if _passed("batch.steps", batch.steps, torch.int64, by_row, device) is not batch.steps:
            raise ValueError("batch.steps must be an ordinary tensor, as the commit writes to it")
        if self._state is not None:
            pass_state(self._state)
        row_slots, entry_slots = rows.commit_slots
        commit = (GuardedCommit if self._guarded else Commit)(
            self._by_slot.steps, self._by_slot.tickets, self._state,
            entry_slots, rows.entry_tickets, tokens, status, counts, mask,
            row_slots, depths, batch.steps,
        )  # fmt: skip
        if isinstance(commit, GuardedCommit):
            commit.entry_steps = rows.entry_steps
        # Noted first, as nothing may follow the commit. A false note only has steps read again.
        changes = self._changes
        agreed, changes.now = rows.checked == changes.now, changes.now + 1
        changes.committed[rows.host_entries] = changes.now
        if agreed:
            rows.checked = changes.now
        self._commit(commit)

    def _occupy(self, slot: int, ticket: int, params: SamplingParams, record: bytes) -> None:
        changes = self._changes
        changes.admitted[slot] = changes.now = changes.now + 1
        self._staging.put(slot, record)
        self._slots.take(slot, params, ticket)

    def _processors(self, row_slots: np.ndarray) -> dict[int, Callable[..., Tensor]]:
        rows = enumerate(map(self._slots.requests.get, row_slots.tolist()))
        return {row: p.logits_processor for row, p in rows if p and p.logits_processor is not None}

    def _rows_of(self, name: str, batch: Batch) -> Rows:
        rows = batch._rows if isinstance(batch, TableBatch) else None
        if (
            rows is None
            or rows.changes is not self._changes
            or batch.seed is not self._by_slot.seed
        ):
            raise ValueError(f"{name} was not made by this table's batch()")
        rows.check_memory()
        return rows


# Between processes, torch would share the tensors, and not the host's record of what they hold.
ForkingPickler.register(RequestTable, lambda table: (pickle.loads, (pickle.dumps(table),)))


def _passed(
    name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """A tensor of the same values whose address may be taken, or `ValueError`."""
    tensor, layout = pass_logits(name, tensor)
    if (layout.dtype, layout.shape, layout.device) != (dtype, shape, device) or layout.strides != (
        1,
    ):
        check_tensor(name, tensor, dtype, shape, device)
    return tensor


def _check_drafts(drafts: Tensor, device: torch.device) -> None:
    if drafts.ndim != 2 or 0 in drafts.shape:
        shape = list(drafts.shape)
        raise ValueError(f"drafts have shape {shape}, not [requests, width] with neither 0")
    check_tensor("drafts", drafts, torch.int64, drafts.shape, device)
