"""Runs users' own logits processors ahead of any backend."""

from typing import cast

import torch
from torch import Tensor

from .batch import Batch
from .call import admit_call
from .result import SampleResult
from .sampler import Sampler, WarmupReport
from .verification import Verifier, VerifyResult, admit_verify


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
        if self._applies(batch):
            logits, _, batch, out = admit_call(self, logits, batch, out)
            logits = self._process(logits, batch)
        return self._inner.sample(logits, batch, out=out)

    def _applies(self, batch: Batch) -> bool:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a graph would replay without the 'processors' that the config lists"
            )
        return bool(getattr(batch, "processors", None))

    @torch.no_grad()
    def _process(self, logits: Tensor, batch: Batch) -> Tensor:
        if not batch.processors or batch.state is None or batch.state.history is None:
            return logits
        config, vocab_size = self.config, self.config.vocab_size
        processed = logits[:, :vocab_size].to(torch.float32, copy=True)
        slots, steps = batch.slots.tolist(), batch.steps.tolist()
        for row, processor in batch.processors.items():
            if not (0 <= slots[row] < len(batch.seed) and 0 <= steps[row] <= config.max_history):
                continue  # it is padding, or the backend reports it as INVALID
            ids = batch.state.history[slots[row], : steps[row]].to(torch.int64, copy=True)
            if (drafts := batch.drafts) is not None:
                requests, width = drafts.tokens.shape
                if depth := int(drafts.depths[row].clamp(0, min(width, steps[row]))):
                    tentative = drafts.tokens[drafts.owners[row].clamp(0, requests - 1), :depth]
                    ids[-depth:] = tentative.clamp(0, vocab_size - 1)
            ids = ids[ids >= 0]  # without images' placeholders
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
        if self._applies(batch):
            logits, _, batch, draft_logits, out = admit_verify(
                self, logits, batch, draft_logits, out
            )
            logits = self._process(logits, batch)
            draft_logits = None if draft_logits is None else draft_logits.float()
        inner = cast(Verifier, self._inner)
        return inner.verify(logits, batch, draft_logits=draft_logits, out=out)


def with_processors(sampler: Sampler) -> Sampler:
    verifies = isinstance(sampler, Verifier)
    return ProcessingVerifier(sampler) if verifies else ProcessingSampler(sampler)
