"""Keeps each running request's settings and step on the device."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..interface.batch import PADDING_SLOT, Batch
from ..interface.config import SamplerConfig
from ..interface.limits import MAX_COUNTER
from ..interface.params import SamplingParams, check_integer, seed_words
from ..interface.result import SampleResult, Status
from ..interface.tensors import check_tensor, concrete_device
from .history import TokenIds, count_tokens
from .seeds import fresh_seed


@dataclass(frozen=True, kw_only=True, eq=False)
class _TableBatch(Batch):
    """A batch that remembers which request each of its rows was made for."""

    index: Tensor  # `slots`, with the spare slot for padding
    tickets: Tensor


@dataclass(frozen=True)
class _Request:
    params: SamplingParams
    ticket: int  # tells it apart from the slot's earlier requests


class RequestTable:
    """The state of up to `config.max_requests` requests, each in a slot.

    No method reads from the device, and a method that raises changes nothing. Use a table from
    one thread, on the stream that samples.
    """

    def __init__(self, config: SamplerConfig, device: str | torch.device) -> None:
        if not isinstance(config, SamplerConfig):
            raise ValueError(f"config must be a SamplerConfig, not {type(config).__name__}")
        self.config, self.device = config, concrete_device(device)
        slots = self._spare = config.max_requests  # rows that commit nothing write to the spare
        self._requests: dict[int, _Request] = {}
        self._free = list(range(slots))
        self._last_ticket = 0
        self._reals = torch.zeros(3, slots, dtype=torch.float32, device=self.device)
        self._integers = torch.zeros(2, slots, dtype=torch.int32, device=self.device)
        self._seeds = torch.zeros(slots, 2, dtype=torch.int32, device=self.device)
        self._progress = torch.zeros(2, slots + 1, dtype=torch.int64, device=self.device)
        self._steps, self._tickets = self._progress[0], self._progress[1]
        self._settings = {
            "temperature": self._reals[0],
            "top_p": self._reals[1],
            "min_p": self._reals[2],
            "top_k": self._integers[0],
            "sample_index": self._integers[1],
            "seed": self._seeds,
        }

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, slot: object) -> bool:
        return slot in self._requests

    def add(
        self, params: SamplingParams, prompt_ids: TokenIds = (), output_ids: TokenIds = ()
    ) -> int:
        """Admit a request and return its slot. To resume one, pass its output so far as well.

        Raises `ValueError` for an id outside the vocabulary, or if no slot is free.
        """
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {type(params).__name__}")
        step = count_tokens("prompt_ids", prompt_ids, self.config.vocab_size)
        step += count_tokens("output_ids", output_ids, self.config.vocab_size)
        return self._admit(params, step)

    @torch.inference_mode()
    def fork(self, slot: int, *, sample_index: int) -> int:
        """Copy a request as it stands into a new slot, to go on as another sample."""
        params = replace(self._request(slot).params, sample_index=sample_index)
        child = self._admit(params, step=0)
        self._steps[child].copy_(self._steps[slot])
        return child

    def remove(self, slot: int) -> None:
        """Free a slot. Batches that were made for its request can no longer affect the table."""
        self._request(slot)
        del self._requests[int(slot)]
        heapq.heappush(self._free, int(slot))

    def batch(self, slots: Sequence[int], *, out: Batch | None = None) -> Batch:
        """A batch with a row for each of `slots`, at their current steps; -1 gives a padding row.

        `out`, an earlier batch of the same length, is refilled in place, so that a CUDA graph
        that captured it sees the new rows.
        """
        if isinstance(slots, Tensor):
            slots = slots.tolist()
        if len(slots) > self.config.max_rows:
            raise ValueError(f"{len(slots)} slots are more than max_rows={self.config.max_rows}")
        tickets = [0 if slot == PADDING_SLOT else self._request(slot).ticket for slot in slots]
        index = [self._spare if slot == PADDING_SLOT else slot for slot in slots]
        rows = torch.tensor([list(slots), index, tickets], dtype=torch.int64, device="cpu")
        rows = rows.to(self.device, non_blocking=True)
        steps = self._steps.index_select(0, rows[1])
        if out is None:
            return _TableBatch(
                slots=rows[0], index=rows[1], tickets=rows[2], steps=steps, **self._settings
            )
        own = self._own("out", out)
        if len(own.slots) != len(slots):
            raise ValueError(f"out has {len(own.slots)} rows, not {len(slots)}; pad with slot -1")
        with torch.inference_mode():
            targets = (own.slots, own.index, own.tickets, own.steps)
            for target, source in zip(targets, (rows[0], rows[1], rows[2], steps), strict=True):
                target.copy_(source)
        return own

    @torch.inference_mode()
    def commit(self, batch: Batch, result: SampleResult, mask: Tensor | None = None) -> None:
        """Advance the batch's requests past the tokens in `result`, and the batch with them.

        Skips the rows that are False in `mask` (bool [rows]), that failed, that are padding, or
        whose request has been removed. A request that fills several rows advances once.
        """
        own = self._own("batch", batch)
        if not isinstance(result, SampleResult):
            raise ValueError(f"result must be a SampleResult, not {type(result).__name__}")
        shape = (own.slots.shape[0],)
        check_tensor("result.status", result.status, torch.int32, shape, self.device)
        taken = self._tickets.index_select(0, own.index) == own.tickets
        taken &= result.status == Status.OK
        if mask is not None:
            check_tensor("mask", mask, torch.bool, shape, self.device)
            taken &= mask
        target = own.index.masked_fill(~taken, self._spare)
        self._steps.index_copy_(0, target, self._steps.index_select(0, target) + 1)
        torch.index_select(self._steps, 0, own.index, out=own.steps)

    @torch.inference_mode()
    def _admit(self, params: SamplingParams, step: int) -> int:
        if not self._free:
            raise ValueError(
                f"all max_requests={self.config.max_requests} slots are in use; "
                "remove a request, or make the table with a larger config"
            )
        slot, ticket = self._free[0], self._last_ticket % MAX_COUNTER + 1
        top_k = min(params.top_k or 0, self.config.vocab_size)
        for target, values in (
            (self._reals[:, slot], (params.temperature, params.top_p, params.min_p)),
            (self._integers[:, slot], (top_k, params.sample_index)),
            (self._seeds[slot], seed_words(fresh_seed() if params.seed is None else params.seed)),
            (self._progress[:, slot], (step, ticket)),
        ):
            target.copy_(torch.tensor(values, dtype=target.dtype, device="cpu"), non_blocking=True)
        heapq.heappop(self._free)
        self._requests[slot], self._last_ticket = _Request(params, ticket), ticket
        return slot

    def _request(self, slot: int) -> _Request:
        if type(slot) is not int:
            slot = check_integer("slot", slot, 0, self._spare - 1)
        if slot not in self._requests:
            raise ValueError(f"slot {slot} holds no request")
        return self._requests[slot]

    def _own(self, name: str, batch: Batch) -> _TableBatch:
        if not isinstance(batch, _TableBatch) or batch.seed is not self._seeds:
            raise ValueError(f"{name} was not made by this table's batch()")
        return batch
