"""The backend under test in an engine's loop: a sampler and a table for one of the `SETUPS`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pytest
import torch
from torch import Tensor

from .. import (
    BackendError,
    Batch,
    RequestTable,
    SampleResult,
    SamplingMasks,
    SamplingParams,
    Verifier,
    VerifyResult,
)
from ..interface.features import LIBRARY_FEATURES
from . import oracle, recipes
from .agreement import NEAR_TIE
from .setups import SETUPS, SIZES
from .subject import Subject

Logits = Sequence[float] | Mapping[int, float] | Tensor  # one row, as in `recipes.row`

TOLERANCE = {"rtol": 2e-5, "atol": 2e-5}  # of a logprob


class Engine:
    """Skips the test unless the backend declares all of `needs`.

    `marks` changes the setup's watermark, and `changes` the rest of its config.
    """

    def __init__(
        self,
        subject: Subject,
        setup: str = "everything",
        *,
        needs: Collection[str] = (),
        marks: Mapping[str, Any] | None = None,
        **changes: Any,
    ) -> None:
        chosen = {**SIZES, **SETUPS[setup], **changes}
        declared = {*subject.target.record.features, *LIBRARY_FEATURES}
        if "watermark" in chosen:
            needs = [*needs, "watermark"]
            chosen["watermark"] = replace(chosen["watermark"], **(marks or {}))
        if not isinstance(chosen.get("order", ""), str):
            needs = [*needs, "orders", "custom_orders"]
        if lacking := sorted(set(needs) - declared):
            pytest.skip(f"{subject.name} does not declare {', '.join(lacking)}")
        chosen["features"] = [name for name in chosen.get("features", ()) if name in declared]
        if "orders" not in declared:
            chosen.pop("order", None)
        self.subject, self.device = subject, subject.device
        try:
            sampler = subject.create(dtypes=[subject.model_dtype], **chosen)
        except BackendError as refusal:  # a device without float64 may refuse to score in it
            if "float64" not in str(refusal) or "watermark" not in chosen:
                raise
            chosen["watermark"] = replace(chosen["watermark"], float64=False)
            sampler = subject.create(dtypes=[subject.model_dtype], **chosen)
        self.sampler = cast(Verifier, sampler)
        self.config = self.sampler.config
        self.table = RequestTable(self.config, self.device, backend=subject.name)
        self._counters: dict[int, tuple[int, int, int]] = {}  # seed, step and sample index

    def has(self, feature: str) -> bool:
        return feature in self.config.features

    def row(self, values: Logits) -> Tensor:
        return values if isinstance(values, Tensor) else recipes.row(values, self.config.vocab_size)

    def add(self, prompt: Sequence[int] = (), output: Sequence[int] = (), **settings: Any) -> int:
        """Admit one request, with seed 0 unless another is given."""
        params = SamplingParams(**{"seed": 0, **settings})
        slot = self.table.add(params, prompt, output)
        step = sum(token >= 0 for token in (*prompt, *output))
        self._counters[slot] = (params.seed or 0, step, params.sample_index)
        return slot

    def add_copies(
        self, prompt: Sequence[int] = (), output: Sequence[int] = (), **settings: Any
    ) -> list[int]:
        """Admit a request under several seeds, for `expect`."""
        if self.has("logprobs"):
            settings = {"logprobs": self.config.max_logprobs, **settings}
        seeds = range(min(self.subject.size(16, emulated=1), self.config.max_requests))
        return [self.add(prompt, output, seed=seed, **settings) for seed in seeds]

    def fork(self, slot: int, sample_index: int) -> int:
        child = self.table.fork(slot, sample_index=sample_index)
        self._counters[child] = (*self._counters[slot][:2], sample_index)
        return child

    def remove(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.table.remove(slot)

    def batch(self, slots: Sequence[int], **options: Any) -> Batch:
        """As the table's, from tensors that may be on the host."""
        placed = {k: v.to(self.device) for k, v in options.items() if isinstance(v, Tensor)}
        return self.table.batch(slots, **{**options, **placed})

    def place(self, logits: Logits, batch: Batch) -> Tensor:
        """Logits on the device. A single row is repeated for the whole batch."""
        logits = self.row(logits).to(self.device)
        return logits.repeat(len(batch.slots), 1) if logits.ndim == 1 else logits

    def sample(self, slots: Sequence[int], logits: Logits, **options: Any) -> SampleResult:
        batch = self.batch(slots, **options)
        return self.sampler.sample(self.place(logits, batch), batch)

    def advance(self, slots: Sequence[int], logits: Logits, **options: Any) -> list[int]:
        """Sample and commit. Every row must succeed."""
        batch = self.batch(slots, **options)
        result = self.sampler.sample(self.place(logits, batch), batch).check()
        self.table.commit(batch, result)
        self._count(slots, [1] * len(slots))
        return result.tokens.tolist()

    def feed(self, slots: Sequence[int], tokens: Sequence[int]) -> None:
        """Commit `tokens` one by one to each slot, as if they had been drawn."""
        batch, result = self.batch(slots), SampleResult.empty(len(slots), self.device)
        result.status.zero_()
        for token in tokens:
            result.tokens.fill_(token)
            self.table.commit(batch, result)
        self._count(slots, [len(tokens)] * len(slots))

    def verify(
        self,
        slots: Sequence[int],
        logits: Logits,
        drafts: Sequence[Sequence[int]] | Tensor,
        *,
        draft_logits: Tensor | None = None,
        **options: Any,
    ) -> VerifyResult:
        """Verify and commit."""
        batch = self.batch(slots, drafts=torch.as_tensor(drafts), **options)
        proposal = None if draft_logits is None else draft_logits.to(self.device)
        result = self.sampler.verify(self.place(logits, batch), batch, draft_logits=proposal)
        self.table.commit(batch, result)
        self._count(slots, result.counts.tolist())
        return result

    def expect(self, slots: Sequence[int], logits: Logits, due: Logits, **by_row: Tensor) -> None:
        """Fail unless each slot draws from the softmax of `due`, in which cut tokens are -inf.

        Tokens are held to the noise, and so are masks and processed logprobs if there are any.
        Each tensor in `by_row` is one row's, and is repeated.
        """
        __tracebackhide__ = True
        options = {name: torch.stack([value] * len(slots)) for name, value in by_row.items()}
        result = self.sample(slots, logits, **options).check()
        logprobs = self.row(due).double().log_softmax(0)
        ids = np.flatnonzero(logprobs > -math.inf)
        for slot, token in zip(slots, result.tokens.tolist(), strict=True):
            noise = oracle.noise(ids, oracle.keys(*self._counters[slot]))
            scores = logprobs.numpy()[ids] - np.log(noise)
            winners = ids[scores >= scores.max() - NEAR_TIE].tolist()
            assert token in winners, f"slot {slot} drew {token}; due: {winners}, from {due}"
        if result.masks is not None:
            for kept in supports(result.masks):
                assert kept == ids.tolist(), f"kept {kept}; due: {ids.tolist()}"
        if result.logprobs is not None and self.config.logprobs_mode == "processed":
            top = logprobs.sort(descending=True).values[: self.config.max_logprobs]
            expect_close(result.logprobs.top, top.expand(len(slots), -1))
            expect_close(result.logprobs.chosen, logprobs[result.tokens.cpu()])

    def expect_effect(self, logits: Logits, due: Logits, **request: Any) -> None:
        """`expect`, for a request that lasts for this check only."""
        __tracebackhide__ = True
        slots = self.add_copies(**request)
        self.expect(slots, logits, due)
        self.remove(slots)

    def expect_kept(self, logits: Logits, kept: Collection[int], **request: Any) -> None:
        """Fail unless the request keeps exactly these tokens, and changes no logit."""
        __tracebackhide__ = True
        scaled = self.row(logits) / request.get("temperature", 1.0)
        self.expect_effect(logits, {token: float(scaled[token]) for token in kept}, **request)

    def _count(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        for slot, count in zip(slots, counts, strict=True):
            if slot >= 0:
                seed, step, sample_index = self._counters[slot]
                self._counters[slot] = (seed, step + count, sample_index)


def expect_close(found: Tensor, due: Any) -> None:
    __tracebackhide__ = True
    due = torch.as_tensor(due, dtype=torch.float64)
    close = torch.allclose(found.cpu().double(), due, equal_nan=True, **TOLERANCE)
    assert found.shape == due.shape and close, f"got {found.tolist()}; due: {due.tolist()}"


def supports(masks: SamplingMasks) -> list[list[int]]:
    """Each row's kept ids. Fails unless its count, its ids and its bitmask say the same."""
    __tracebackhide__ = True
    bits = np.unpackbits(masks.packed.cpu().numpy(), axis=1, bitorder="little")
    rows = [np.flatnonzero(row).tolist() for row in bits]
    width = masks.token_ids.shape[1]
    for kept, count, ids in zip(rows, masks.counts.tolist(), masks.token_ids.tolist(), strict=True):
        assert count == len(kept), f"a count of {count} for the bitmask of {kept}"
        assert ids == (kept + [-1] * width)[:width], f"the ids {ids} for the bitmask of {kept}"
    return rows


def grammar_mask(allowed: Collection[int], vocab_size: int) -> Tensor:
    """One row of int32 words."""
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[list(allowed)] = True
    return torch.from_numpy(np.packbits(bits, bitorder="little").view("<i4"))
