"""The contract behind the `Sampler` and `Verifier` protocols."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import admit_call
from ...interface.config import SamplerConfig
from ...interface.options import RowOptions, row_options
from ...interface.result import SampleResult, writing_to
from ...interface.rows import RowSettings
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, accept_drafts, admit_verify
from .pipeline import Pipeline

# Logits taken at a time, on the devices that have float64. Any other device uses the CPU.
_CHUNK_LOGITS = {"cpu": 2**17, "cuda": 2**24}


class ReferenceSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config

    def warmup(self) -> WarmupReport:
        return WarmupReport()

    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        logits, _, batch, out = admit_call(self, logits, batch, out)
        with writing_to(out):
            for pipeline in self.pipelines(logits, batch):
                pipeline.write(out)
        return out

    @torch.no_grad()
    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        logits, _, batch, draft_logits, out = admit_verify(self, logits, batch, draft_logits, out)
        with writing_to(out.rows):
            for pipeline in self.pipelines(logits, batch):
                pipeline.write(out.rows, draft_logits)
        return accept_drafts(batch, out)

    def pipelines(self, logits: Tensor, batch: Batch) -> Iterator[Pipeline]:
        vocab_size = self.config.vocab_size
        worker = self.device if self.device.type in _CHUNK_LOGITS else torch.device("cpu")
        settings, options = row_options(batch, self.config)
        size = max(1, _CHUNK_LOGITS[worker.type] // vocab_size)
        for start in range(0, len(logits), size):
            rows = slice(start, start + size)
            yield Pipeline(
                self.config,
                batch,
                rows,
                logits[rows, :vocab_size].detach().to(worker, torch.float32),
                RowSettings._make(column[rows].to(worker) for column in settings),
                RowOptions._make(None if c is None else c[rows].to(worker) for c in options),
            )
