"""Keeps each running request's settings, step and history on the device."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import PADDING_SLOT, Batch
from ..interface.checks import check_integer
from ..interface.commit import Commit, commit_with_torch
from ..interface.config import SamplerConfig
from ..interface.drafts import Drafts
from ..interface.limits import MAX_COUNTER
from ..interface.params import SamplingParams, seed_words
from ..interface.result import SampleResult
from ..interface.tensors import check_tensor, concrete_device, leading_size
from ..interface.verification import VerifyResult
from ..registry.selection import accelerator
from .fit import check_fit
from .history import TokenIds, real_tokens
from .layout import draft_layout
from .seeds import fresh_seed
from .storage import allocate_state, copy_slot, encode, upload, write_slot

_NO_TICKET = -1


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
        self._commit = accelerator("commit", self.device, backend) or commit_with_torch
        if config.watermark and config.watermark.prf:  # such a config compiles no kernel at all
            self._commit = commit_with_torch
        slots = self._spare = config.max_requests  # what commits nothing writes to the spare slot
        self._requests: dict[int, SamplingParams] = {}
        self._free = list(range(slots))
        # A ticket tells a request apart from the earlier ones in its slot.
        self._host_tickets = np.full(slots + 1, _NO_TICKET)
        self._last_ticket = 0
        self._watermark = config.watermark

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.full(shape, 0, dtype=dtype, device=self.device)  # Gaudi: no int64 zeros

        self._reals, self._integers = zeros(3, slots, dtype=torch.float32), zeros(3, slots)
        self._seeds, self._progress = zeros(slots, 2), zeros(2, slots + 1, dtype=torch.int64)
        self._steps, self._tickets = self._progress[0], self._progress[1]
        self._state = allocate_state(config, self.device)
        self._by_slot: dict[str, Any] = {
            "temperature": self._reals[0],
            "top_p": self._reals[1],
            "min_p": self._reals[2],
            "top_k": self._integers[0],
            "sample_index": self._integers[1],
            "seed": self._seeds,
            "state": self._state,
        }
        if "logprobs" in config.features:
            self._by_slot["logprobs"] = self._integers[2]
            self._by_slot["logprob_token_ids"] = zeros(slots, config.max_logprob_token_ids)

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, slot: object) -> bool:
        return slot in self._requests

    @torch.inference_mode()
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
        write_slot(self._state, slot, rows)
        return slot

    @torch.inference_mode()
    def fork(self, slot: int, *, sample_index: int) -> int:
        """Copy a request as it stands into a new slot, to go on as another sample."""
        slot = self._occupied(slot)
        child = self._admit(replace(self._requests[slot], sample_index=sample_index), step=0)
        self._steps[child].copy_(self._steps[slot])
        if self._state is not None:
            copy_slot(self._state, slot, child)
        return child

    def remove(self, slot: int) -> None:
        """Free a slot. Batches that were made for its request can no longer affect the table."""
        slot = self._occupied(slot)
        del self._requests[slot]
        self._host_tickets[slot] = _NO_TICKET
        heapq.heappush(self._free, slot)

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
        entries = self._entries(slots)
        entry_slots = np.where(entries == PADDING_SLOT, self._spare, entries)
        tickets = np.full(len(entries), _NO_TICKET)
        first = np.unique(entries, return_index=True)[1]  # only a slot's first entry commits
        tickets[first] = self._host_tickets[entry_slots[first]]
        parts = [entries, entry_slots, entry_slots, tickets]
        if drafts is not None:
            if leading_size("drafts", drafts) != len(entries):
                raise ValueError(f"drafts has {len(drafts)} rows for {len(entries)} slots")
            layout = draft_layout(len(entries), drafts.shape[-1], draft_counts, ahead)
            parts = [entries[layout.owners], entry_slots[layout.owners], *parts[2:], *layout]
        elif draft_counts is not None or ahead is not None:
            raise ValueError("draft_counts and ahead need drafts")
        if len(parts[0]) > self.config.max_rows:
            raise ValueError(f"{len(parts[0])} rows are more than max_rows={self.config.max_rows}")
        processors = self._processors(parts[0])
        packed = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
        by_row: dict[str, Any] = {
            "grammar_mask": grammar_mask,
            "forced_tokens": forced_tokens,
            "watermark_skip": watermark_skip,
        }
        if out is not None:
            return self._refill(out, packed, len(parts[0]), by_row, drafts, processors)

        packed = packed.to(self.device, non_blocking=True)
        views = packed.split([len(part) for part in parts])
        steps, tentative = self._steps.index_select(0, views[1]), None
        if drafts is not None:
            runs = {} if ahead is not None else {"first_rows": views[6], "counts": views[7]}
            tentative = Drafts(tokens=drafts, owners=views[4], depths=views[5], **runs)
            steps += tentative.depths
        return _TableBatch(
            packed=packed,
            slots=views[0],
            row_slots=views[1],
            entry_slots=views[2],
            entry_tickets=views[3],
            steps=steps,
            drafts=tentative,
            processors=processors,
            **by_row,
            **self._by_slot,
        )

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
                self._steps, self._tickets, self._state, own.entry_slots, own.entry_tickets,
                result.tokens, result.status, counts, mask,
                own.row_slots, drafts.depths if drafts else None, own.steps,
            )
        )  # fmt: skip

    def _admit(self, params: SamplingParams, step: int) -> int:
        if not self._free:
            raise ValueError(
                f"all max_requests={self.config.max_requests} slots are in use; "
                "remove a request, or make the table with a larger config"
            )
        slot, ticket = self._free[0], self._last_ticket % MAX_COUNTER + 1
        top_k = min(params.top_k or 0, self.config.vocab_size)
        reported = (params.logprobs or 0) if "logprobs" in params.features() else -1
        upload(self._reals[:, slot], (params.temperature, params.top_p, params.min_p))
        upload(self._integers[:, slot], (top_k, params.sample_index, reported))
        upload(self._seeds[slot], seed_words(fresh_seed() if params.seed is None else params.seed))
        upload(self._progress[:, slot], (step, ticket))
        if reported >= 0:
            unused = [-1] * (self.config.max_logprob_token_ids - len(params.logprob_token_ids))
            upload(self._by_slot["logprob_token_ids"][slot], [*params.logprob_token_ids, *unused])
        heapq.heappop(self._free)
        self._requests[slot] = params
        self._host_tickets[slot] = self._last_ticket = ticket
        return slot

    def _occupied(self, slot: int) -> int:
        slot = check_integer("slot", slot, 0, self._spare - 1)
        if slot not in self._requests:
            raise ValueError(f"slot {slot} holds no request")
        return slot

    def _entries(self, slots: Sequence[int]) -> np.ndarray:
        given = slots.tolist() if isinstance(slots, Tensor | np.ndarray) else slots
        if not isinstance(given, Iterable):
            raise ValueError(f"slots={slots!r} must be a list; pass [slot] for one")
        listed = list(given)
        if set(map(type, listed)) - {int} or set(listed) - self._requests.keys() - {PADDING_SLOT}:
            listed = [slot if slot == PADDING_SLOT else self._occupied(slot) for slot in listed]
        return np.array(listed, np.int64)

    def _processors(self, row_slots: np.ndarray) -> dict[int, Callable[..., Tensor]] | None:
        if "processors" not in self.config.features:
            return None
        rows = enumerate(map(self._requests.get, row_slots.tolist()))
        return {row: p.logits_processor for row, p in rows if p and p.logits_processor is not None}

    @torch.inference_mode()
    def _refill(
        self,
        out: Batch,
        packed: Tensor,
        rows: int,
        by_row: dict[str, Tensor | None],
        drafts: Tensor | None,
        processors: dict[int, Callable[..., Tensor]] | None,
    ) -> Batch:
        own = self._own("out", out)
        if drafts is not (own.drafts and own.drafts.tokens) or any(
            tensor is not getattr(own, name) for name, tensor in by_row.items()
        ):
            raise ValueError("out was made with other tensors; pass the same ones, filled in anew")
        if own.slots.shape[0] != rows or own.packed.shape != packed.shape:
            raise ValueError(f"out has {len(own.slots)} rows, not these {rows}; pad with slot -1")
        own.packed.copy_(packed, non_blocking=True)
        torch.index_select(self._steps, 0, own.row_slots, out=own.steps)
        if own.drafts is not None:
            own.steps.add_(own.drafts.depths)
        vars(own)["processors"] = processors
        return own

    def _own(self, name: str, batch: Batch) -> _TableBatch:
        if not isinstance(batch, _TableBatch) or batch.seed is not self._seeds:
            raise ValueError(f"{name} was not made by this table's batch()")
        return batch
