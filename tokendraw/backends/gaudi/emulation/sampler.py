"""The sampler of the backend `gaudi-emulated`."""

import torch
from torch import Tensor

from ....interface.batch import Batch
from ....interface.config import SamplerConfig
from ....interface.result import SampleResult
from ....interface.sampler import WarmupReport
from ....interface.verification import VerifyResult
from ..sampler import GaudiSampler
from .device import Emulation


class EmulatedSampler:
    """The Gaudi sampler on CPU tensors, with every call under `emulation`.

    That is the one inside which it was created, or else a new one in eager mode.
    """

    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self.emulation = Emulation.current() or Emulation()
        with self.emulation:
            self._sampler = GaudiSampler(device, config)

    def warmup(self) -> WarmupReport:
        with self.emulation:
            return self._sampler.warmup()

    @torch.compiler.disable
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        with self.emulation:
            return self._sampler.sample(logits, batch, out=out)

    @torch.compiler.disable
    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        with self.emulation:
            return self._sampler.verify(logits, batch, draft_logits=draft_logits, out=out)
