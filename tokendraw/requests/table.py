"""Keeps each running request's settings, step and history on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import ROW_OPTIONS, Batch, check_row_option
from ..interface.commit import Commit, commit_with_torch
from ..interface.config import SamplerConfig
from ..interface.drafts import Drafts
from ..interface.params import SamplingParams
from ..interface.result import SampleResult
from ..interface.tensors import check_tensor, concrete_device, leading_size
from ..interface.verification import VerifyResult
from ..registry.selection import accelerator
from .fit import check_fit
from .history import TokenIds, real_tokens
from .layout import draft_layout
from .settings import Settings
from .slots import Slots
from .storage import allocate_state, copy_slot, encode, upload, write_slot

_ByRow = tuple[Tensor | None, ...]  # in the order of ROW_OPTIONS


@dataclass(frozen=True, kw_only=True, eq=False)
class _TableBatch(Batch):
    """A batch that remembers which requests it was made for. See `Commit` for the fields."""

    packed: Tensor  # these, `slots` and the drafts' layout are parts of it: one copy fills all
    row_slots: Tensor
    entry_slots: Tensor
    entry_tickets: Tensor


class RequestTable:
    """The state of up to `config.max_requests` requests, each in a slot.

    No method reads from the device, and a method that raises changes nothing. Use a table from
    one thread, on the stream that samples. `backend` is as in `create_sampler`; it only decides
    whose code does the commits.
    """

    def __init__(
        self, config: SamplerConfig, device: str | torch.device, *, backend: str | None = None
    ) -> None:
        if not isinstance(config, SamplerConfig):
            raise ValueError(f"config must be a SamplerConfig, not {type(config).__name__}")
        self.config, self.device = config, concrete_device(device)
        self._commit = accelerator("commit", self.device, backend, config) or commit_with_torch
        self._slots, self._settings = Slots(config.max_requests), Settings(config, self.device)
        self._state = allocate_state(config, self.device)
        self._watermark = config.watermark

    def __len__(self) -> int:
        return len(self._slots.requests)

    def __contains__(self, slot: object) -> bool:
        return slot in self._slots.requests

    def add(
        self, params: SamplingParams, prompt_ids: TokenIds = (), output_ids: TokenIds = ()
    ) -> int:
        """Admit a request and return its slot. To resume one, pass its output so far as well.

        Raises `ValueError` if the request does not fit the config, or if no slot is free.
        """
        check_fit(params, self.config)
        prompt = real_tokens("prompt_ids", prompt_ids, self.config.vocab_size)
        output = real_tokens("output_ids", output_ids, self.config.vocab_size)
        if self._state is None:
            return self._admit(params, len(prompt) + len(output))
        watermark = None if params.watermark is False else self._watermark
        rows = encode(self.config, params, prompt, output, watermark)
        slot = self._admit(params, len(prompt) + len(output))
        # Until the new ticket is sent, a commit of the slot's last request would reach this state.
        self._settings.tickets[slot].zero_()
        write_slot(self._state, slot, rows)
        return slot

    def fork(self, slot: int, *, sample_index: int) -> int:
        """Copy a request as it stands into a new slot, to go on as another sample."""
        slot = self._slots.occupied(slot)
        child = self._admit(replace(self._slots.requests[slot], sample_index=sample_index), step=0)
        self._settings.send()
        self._settings.steps[child].copy_(self._settings.steps[slot])
        if self._state is not None:
            copy_slot(self._state, slot, child)
        return child

    def remove(self, slot: int) -> None:
        """Free a slot. Batches that were made for its request can no longer affect the table."""
        self._slots.release(self._slots.occupied(slot))

    def rotate_watermark_key(self, key: int) -> None:
        """Mark the requests added from now on with another key. Running ones keep theirs."""
        if self._watermark is None:
            raise ValueError("the config has no watermark")
        self._watermark = replace(self._watermark, key=key)

    def batch(
        self,
        slots: Sequence[int],
        *,
        grammar_mask: Tensor | None = None,
        forced_tokens: Tensor | None = None,
        watermark_skip: Tensor | None = None,
        drafts: Tensor | None = None,
        draft_counts: Sequence[int] | None = None,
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
        row_slots, packed = entries[0], entries.ravel()
        sizes = [len(row_slots)] * 3
        if drafts is not None:
            if leading_size("drafts", drafts) != len(row_slots):
                raise ValueError(f"drafts has {len(drafts)} rows for {len(row_slots)} slots")
            layout = draft_layout(len(row_slots), drafts.shape[-1], draft_counts, ahead)
            row_slots = row_slots[layout.owners]
            parts = [row_slots, entries[1], entries[2], entries[1, layout.owners], *layout]
            packed, sizes = np.concatenate(parts, dtype=np.int64), [len(part) for part in parts]
        elif draft_counts is not None or ahead is not None:
            raise ValueError("draft_counts and ahead need drafts")
        if sizes[0] > self.config.max_rows:
            raise ValueError(f"{sizes[0]} rows are more than max_rows={self.config.max_rows}")
        by_row = grammar_mask, forced_tokens, watermark_skip
        if self._settings.unsent:
            self._settings.send()
        if out is None:
            own = self._new_batch(packed, sizes, by_row, drafts, verifies=ahead is None)
        else:
            own = self._refill(self._own("out", out), packed, sizes[0], by_row, drafts)
        if "processors" in self.config.features:
            vars(own)["processors"] = self._processors(row_slots)
        return own

    def commit(
        self, batch: Batch, result: SampleResult | VerifyResult, mask: Tensor | None = None
    ) -> None:
        """Advance the batch's requests past the tokens in `result`, and the batch with them.

        Skips the slots that are False in `mask` (bool, one for each slot given to `batch`), that
        failed, that are padding, or whose request has been removed. Of a slot's repeats, the
        first one counts.
        """
        own, drafts = self._own("batch", batch), batch.drafts
        if drafts is not None and drafts.counts is None:
            raise ValueError("a batch that samples ahead cannot be committed; verify its drafts")
        due = SampleResult if drafts is None else VerifyResult
        if not isinstance(result, due):
            raise ValueError(f"result must be a {due.__name__}, not {type(result).__name__}")
        shape = own.entry_slots.shape
        check_tensor("result.status", result.status, torch.int32, shape, self.device)
        if mask is not None:
            check_tensor("mask", mask, torch.bool, shape, self.device)
        counts = result.counts if isinstance(result, VerifyResult) else None
        self._commit(
            Commit(
                self._settings.steps, self._settings.tickets, self._state,
                own.entry_slots, own.entry_tickets, result.tokens, result.status, counts, mask,
                own.row_slots, drafts.depths if drafts else None, own.steps,
            )
        )  # fmt: skip

    def _admit(self, params: SamplingParams, step: int) -> int:
        slot, ticket = self._slots.next_free()
        self._settings.write(slot, ticket, step, params)
        self._slots.take(params)
        return slot

    def _processors(self, row_slots: np.ndarray) -> dict[int, Callable[..., Tensor]]:
        rows = enumerate(map(self._slots.requests.get, row_slots.tolist()))
        return {row: p.logits_processor for row, p in rows if p and p.logits_processor is not None}

    def _new_batch(
        self,
        values: np.ndarray,
        sizes: list[int],
        by_row: _ByRow,
        drafts: Tensor | None,
        verifies: bool,
    ) -> _TableBatch:
        packed = torch.from_numpy(values).to(self.device, non_blocking=True, copy=True)
        slots, entry_slots, entry_tickets, *layout = packed.split_with_sizes(sizes)
        row_slots = layout[0] if layout else entry_slots
        steps, tentative = self._settings.steps.index_select(0, row_slots), None
        if drafts is not None:
            runs = {"first_rows": layout[3], "counts": layout[4]} if verifies else {}
            tentative = Drafts(tokens=drafts, owners=layout[1], depths=layout[2], **runs)
            steps += tentative.depths
        # Checking the table's own tensors would take longer than all the rest.
        batch = object.__new__(_TableBatch)
        vars(batch).update(
            self._settings.by_slot,
            packed=packed,
            slots=slots,
            row_slots=row_slots,
            entry_slots=entry_slots,
            entry_tickets=entry_tickets,
            steps=steps,
            drafts=tentative,
            state=self._state,
        )
        for name, tensor in zip(ROW_OPTIONS, by_row, strict=True):
            if tensor is not None:
                check_row_option(name, tensor, sizes[0], self.device)
                vars(batch)[name] = tensor
        return batch

    def _refill(
        self, own: _TableBatch, values: np.ndarray, rows: int, by_row: _ByRow, drafts: Tensor | None
    ) -> _TableBatch:
        if not torch.is_inference_mode_enabled() and own.steps.is_inference():
            with torch.inference_mode():
                return self._refill(own, values, rows, by_row, drafts)
        if (
            by_row[0] is not own.grammar_mask
            or by_row[1] is not own.forced_tokens
            or by_row[2] is not own.watermark_skip
            or drafts is not (own.drafts and own.drafts.tokens)
        ):
            raise ValueError("out was made with other tensors; pass the same ones, filled in anew")
        if own.slots.numel() != rows or own.packed.numel() != len(values):
            raise ValueError(f"out has {len(own.slots)} rows, not these {rows}; pad with slot -1")
        upload(own.packed, values)
        torch.index_select(self._settings.steps, 0, own.row_slots, out=own.steps)
        if own.drafts is not None:
            own.steps.add_(own.drafts.depths)
        return own

    def _own(self, name: str, batch: Batch) -> _TableBatch:
        if not isinstance(batch, _TableBatch) or batch.seed is not self._settings.by_slot["seed"]:
            raise ValueError(f"{name} was not made by this table's batch()")
        return batch
