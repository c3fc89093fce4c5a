"""From hidden states to tokens: the protocol that users call, and the one that speeds it up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from .batch import Batch
from .config import SamplerConfig
from .result import SampleResult
from .sampler import WarmupReport
from .verification import VerifyResult


@runtime_checkable
class Head(Protocol):
    """A model's last layer and a sampler. It owns scratch memory: give each stream its own.

    `hidden` is always [rows, width], with the weight's dtype and device, and any strides.
    """

    config: SamplerConfig
    device: torch.device
    screened_rows: int  # the largest batch that takes the screen; 0 if none does

    def warmup(self) -> WarmupReport:
        """Compile all that a call can launch."""
        ...

    def logits(self, hidden: Tensor) -> Tensor:
        """A new tensor of every logit, by the plain matmul, with no gradient."""
        ...

    def sample(
        self, hidden: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        """What a sampler's `sample` gives on `logits(hidden)`, but for the order of a sum."""
        ...

    def verify(
        self,
        hidden: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        """The same for a sampler's `verify`. The config must list "speculation"."""
        ...

    def refresh(self) -> None:
        """Catch up with a weight that has changed. Captured graphs stay valid unless it moved."""
        ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection:
    """What defines a head's logits. The tensors are the user's own, and may change in place.

    `hidden @ weight.T + bias` is summed in float32 or wider, and rounded to `dtype`. It is then
    multiplied by `scale`, and under a soft cap by `1 / soft_cap`, put through tanh, and multiplied
    by `soft_cap`. Each of those steps is done in float32 and rounded to `dtype`, as in a model.

    Attributes:
        weight: [at least vocab_size, width], with contiguous rows.
        bias: Contiguous, with the weight's dtype and an entry for each of its rows.
        scale: Positive.
        soft_cap: Positive, or None.
        dtype: The weight's, or float32.
    """

    weight: Tensor
    bias: Tensor | None
    scale: float
    soft_cap: float | None
    dtype: torch.dtype


class Screen(Protocol):
    """Finds the logits that can matter to a draw, without reading all of the weight.

    Its head checks every argument, and makes one call at a time.
    """

    max_rows: int  # larger batches take the plain matmul

    def warmup(self) -> WarmupReport: ...

    def fill(self, hidden: Tensor, batch: Batch, logits: Tensor) -> None:
        """Write logits on which the sampler gives each row the token and status of the true ones.

        `logits` is [rows, at least vocab_size]. Each of its rows is contiguous, and starts a whole
        number of groups of 64 after the last. There is at least one row.
        """
        ...

    def is_stale(self) -> bool:
        """Whether a `fill` has found the weight changed. It does not wait for the device.

        A change to a whole row is found at once, and one to a single weight within 1,024 calls.
        """
        ...

    def refresh(self) -> None:
        """Read the weight again, into the same memory. Called once before the first `fill`."""
        ...
