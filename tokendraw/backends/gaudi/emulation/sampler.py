"""The sampler of the backend `gaudi-emulated`."""

import threading
from typing import Any

import torch
from torch import Tensor

from ....interface.batch import Batch
from ....interface.config import SamplerConfig
from ....interface.gate import pass_batch
from ....interface.memory import readable
from ....interface.result import SampleResult
from ....interface.sampler import WarmupReport
from ....interface.verification import VerifyResult
from ..sampler import GaudiSampler
from .device import Emulation


def _unwrapped(name: str, given: Any) -> Any:
    """Waiting for a collective is the caller's work, which the device's table does not list."""
    return readable(name, given) if isinstance(given, Tensor) else given


class EmulatedSampler:
    """The Gaudi sampler on CPU tensors, with every call under `emulation`.

    That is the one inside which it was created, or else a new one in eager mode.
    """

    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self.emulation = Emulation.current() or Emulation()
        with self.emulation:
            self._sampler = GaudiSampler(device, config)
        self._turn = threading.Lock()  # an emulation serves one thread at a time

    def __reduce__(self) -> tuple[Any, ...]:
        return EmulatedSampler, (self.device, self.config)

    def warmup(self) -> WarmupReport:
        with self._turn, self.emulation:
            return self._sampler.warmup()

    @torch.compiler.disable
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        logits, batch = _unwrapped("logits", logits), pass_batch(batch)[0]
        with self._turn, self.emulation:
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
        logits, batch = _unwrapped("logits", logits), pass_batch(batch)[0]
        draft_logits = _unwrapped("draft_logits", draft_logits)
        with self._turn, self.emulation:
            return self._sampler.verify(logits, batch, draft_logits=draft_logits, out=out)
