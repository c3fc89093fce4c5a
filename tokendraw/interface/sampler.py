"""The protocol that every backend's sampler meets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    import torch

    from .batch import Batch
    from .config import SamplerConfig
    from .result import SampleResult


@dataclass(frozen=True, kw_only=True)
class WarmupReport:
    """The variants that are now ready, compiled or loaded from a cache, and the time it took."""

    variants: tuple[str, ...] = ()
    seconds: float = 0.0


@runtime_checkable
class Sampler(Protocol):
    """Draws tokens on one device. It owns scratch memory: give each stream its own."""

    config: SamplerConfig
    device: torch.device

    def warmup(self) -> WarmupReport:
        """Compile all that the config can launch, so that `sample` never has to."""
        ...

    def sample(
        self, logits: torch.Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        """Draw one token for each row of `logits`, changing neither `logits` nor `batch`.

        Returns `out` if it is given, or else a new result. Raises `ValueError` for a wrong
        shape, dtype or device. A fault in one row's values shows in that row's status.
        """
        ...
