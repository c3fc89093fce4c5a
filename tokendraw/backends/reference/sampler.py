"""The contract behind the `Sampler` protocol."""

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig
from ...interface.result import SampleResult
from ...interface.rows import RowSettings, row_settings
from ...interface.sampler import WarmupReport
from .contract import draw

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
        out = check_call(self, logits, batch, out)
        vocab_size = self.config.vocab_size
        worker = self.device if self.device.type in _CHUNK_LOGITS else torch.device("cpu")
        settings = row_settings(batch, vocab_size)
        chunk = max(1, _CHUNK_LOGITS[worker.type] // vocab_size)
        for start in range(0, len(logits), chunk):
            rows = slice(start, start + chunk)
            part = RowSettings(*(column[rows].to(worker) for column in settings))
            out.tokens[rows], out.status[rows] = draw(logits[rows, :vocab_size].to(worker), part)
        return out
