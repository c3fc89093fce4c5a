"""Runs users' own logits processors ahead of any backend."""

from typing import cast

import torch
from torch import Tensor

from .batch import Batch
from .call import check_call
from .result import SampleResult
from .sampler import Sampler, WarmupReport
from .verification import Verifier, VerifyResult, check_verify


class ProcessingSampler:
    """Wraps a backend's sampler. A batch with no processor passes straight through.

    Any other costs a float32 copy of the logits, a wait for the device, and a call for each row.
    """

    def __init__(self, inner: Sampler) -> None:
        self._inner = inner
        self.config, self.device = inner.config, inner.device

    def warmup(self) -> WarmupReport:
        return self._inner.warmup()

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        return self._inner.sample(self._process(logits, batch), batch, out=out)

    @torch.no_grad()
    def _process(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a graph would replay without the 'processors' that the config lists"
            )
        if not batch.processors or batch.state is None or batch.state.history is None:
            return logits
        vocab_size = self.config.vocab_size
        processed = logits[:, :vocab_size].to(torch.float32, copy=True)
        slots, steps = batch.slots.tolist(), batch.steps.tolist()
        for row, processor in batch.processors.items():
            if steps[row] > self.config.max_history:
                continue  # the backend reports it as INVALID
            ids = batch.state.history[slots[row], : steps[row]].to(torch.int64, copy=True)
            if batch.drafts is not None and (depth := int(batch.drafts.depths[row])):
                tentative = batch.drafts.tokens[batch.drafts.owners[row], :depth]
                ids[-depth:] = tentative.clamp(0, vocab_size - 1)
            scores = processor(ids[None], processed[row : row + 1])
            if not isinstance(scores, Tensor) or scores.shape != (1, vocab_size):
                raise ValueError(
                    f"row {row}'s logits_processor must return a tensor of shape [1, {vocab_size}]"
                )
            processed[row : row + 1] = scores
        return processed


class ProcessingVerifier(ProcessingSampler):
    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        out = check_verify(self, logits, batch, draft_logits, out)
        processed = self._process(logits, batch)
        if draft_logits is not None and processed is not logits:
            draft_logits = draft_logits.float()
        inner = cast(Verifier, self._inner)
        return inner.verify(processed, batch, draft_logits=draft_logits, out=out)


def with_processors(sampler: Sampler) -> Sampler:
    verifies = isinstance(sampler, Verifier)
    return ProcessingVerifier(sampler) if verifies else ProcessingSampler(sampler)
