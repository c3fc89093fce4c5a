"""Rehearses an engine's calls on padding rows, with a table that lasts for the warm-up only."""

from dataclasses import replace

import torch
from torch import Tensor

from ...interface.batch import PADDING_SLOT, Batch
from ...interface.config import dtype_name
from ...interface.params import SamplingParams
from ...interface.result import SampleResult
from ...interface.verification import Verifier, VerifyResult
from ...requests.table import RequestTable
from .runtime import buckets, runtime_for


class Rehearsal:
    """Graphs depend on the shapes of a table's state, and `batch` and `commit` build some too."""

    def __init__(self, sampler: Verifier) -> None:
        self._sampler, self._config, self._device = sampler, sampler.config, sampler.device
        self._end_graph = runtime_for(self._device).end_graph
        backend = "gaudi" if self._device.type == "hpu" else "gaudi-emulated"
        self._table = RequestTable(self._config, self._device, backend=backend)
        self._end_graph()

    def run(self, int64_seeds: bool) -> tuple[str, ...]:
        """Returns the names of the variants."""
        config, variants = self._config, []
        speculates = "speculation" in config.features
        for rows in _sizes(config.max_rows):
            for dtype in config.dtypes:
                self._sample(self._batch(rows), dtype)
                variants.append(f"rows={rows} {dtype_name(dtype)}")
            if speculates:
                self._sample(self._batch(rows, config.max_drafts, ahead=0), torch.float32)
                batch = self._batch(rows, config.max_drafts, draft_counts=[0] * rows)
                self._verify(batch, torch.float32)
        for requests in _sizes(config.max_requests) if speculates else ():
            if requests * (config.max_drafts + 1) <= config.max_rows:
                for dtype in config.dtypes:
                    self._verify(self._batch(requests, config.max_drafts), dtype)
                    variants.append(f"verify requests={requests} {dtype_name(dtype)}")
        if int64_seeds:
            batch = replace(self._batch(1), seed=self._zeros(torch.int64, config.max_requests))
            self._sampler.sample(self._zeros(torch.float32, 1, config.vocab_size), batch)
        return tuple(variants)

    def _batch(
        self,
        entries: int,
        width: int = 0,
        ahead: int | None = None,
        draft_counts: list[int] | None = None,
    ) -> Batch:
        drafts = self._zeros(torch.int64, entries, width) if width else None
        slots = [PADDING_SLOT] * entries
        self._table.remove(self._table.add(SamplingParams(seed=0, watermark=False)))
        self._end_graph()
        for _ in range(2):  # the first one also sends that admission
            batch = self._table.batch(slots, drafts=drafts, ahead=ahead, draft_counts=draft_counts)
            self._end_graph()
        return batch

    def _sample(self, batch: Batch, dtype: torch.dtype) -> None:
        logits = self._zeros(dtype, len(batch.slots), self._config.vocab_size)
        result = self._sampler.sample(logits, batch)
        if batch.drafts is None:
            self._commit(batch, result)

    def _verify(self, batch: Batch, dtype: torch.dtype) -> None:
        assert batch.drafts is not None
        vocab_size, draft_logits = self._config.vocab_size, None
        if "rejection" in self._config.features:
            draft_logits = self._zeros(dtype, *batch.drafts.tokens.shape, vocab_size)
        logits = self._zeros(dtype, len(batch.slots), vocab_size)
        self._commit(batch, self._sampler.verify(logits, batch, draft_logits=draft_logits))

    def _commit(self, batch: Batch, result: SampleResult | VerifyResult) -> None:
        for mask in (None, self._zeros(torch.bool, len(result.status))):
            self._table.commit(batch, result, mask)

    def _zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        zeros = torch.full(shape, 0, dtype=dtype, device=self._device)
        self._end_graph()
        return zeros


def _sizes(most: int) -> list[int]:
    return [min(size, most) for size in buckets(most)]
