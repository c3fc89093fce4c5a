"""What a call to a sampler gives back."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from .config import SamplerConfig
from .errors import SamplingError
from .logprobs import Logprobs
from .masks import SamplingMasks
from .memory import values_of, writing
from .tensors import check_tensor, leading_size


class Status(IntEnum):
    """How a row went. INVALID outranks NAN, which outranks EMPTY. A failed row has token 0."""

    OK = 0
    NAN = 1
    EMPTY = 2
    INVALID = 3


_CAUSES = {
    Status.NAN: "a logit is NaN",
    Status.EMPTY: "every token is -inf or banned",
    Status.INVALID: "a setting, slot or step is out of range, or the history is full",
}
_ROWS_NAMED = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleResult:
    """One token and one status for each row, on the logits' device.

    Attributes:
        tokens: int64 [rows], always in range.
        status: int32 [rows], values of `Status`.
        logprobs: If the config lists "logprobs".
        masks: If the config lists "masks".
    """

    tokens: Tensor
    status: Tensor
    logprobs: Logprobs | None = None
    masks: SamplingMasks | None = None

    _seal = None  # the gate gives each instance its own

    def __post_init__(self) -> None:
        shape = (leading_size("tokens", self.tokens),)
        check_tensor("tokens", self.tokens, torch.int64, shape, self.tokens.device)
        check_tensor("status", self.status, torch.int32, shape, self.tokens.device)
        for name, part in (
            ("logprobs", self.logprobs and self.logprobs.rank),
            ("masks", self.masks and self.masks.counts),
        ):
            if part is not None:
                check_tensor(name, part, torch.int32, shape, self.tokens.device)

    @classmethod
    def empty(
        cls, rows: int, device: str | torch.device, config: SamplerConfig | None = None
    ) -> SampleResult:
        """An unfilled result, to pass as `out`. Logprobs and masks need the config."""
        logprobs = masks = None
        if config is not None and "logprobs" in config.features:
            logprobs = Logprobs.empty(rows, device, config)
        if config is not None and "masks" in config.features:
            masks = SamplingMasks.empty(rows, device, config.vocab_size, config.mask_width)
        tokens = torch.empty(rows, dtype=torch.int64, device=device)
        status = torch.empty(rows, dtype=torch.int32, device=device)
        if cls is not SampleResult or torch.compiler.is_dynamo_compiling():
            return cls(tokens=tokens, status=status, logprobs=logprobs, masks=masks)
        result = object.__new__(cls)  # checking these would take as long as allocating them
        vars(result).update(tokens=tokens, status=status, logprobs=logprobs, masks=masks)
        return result

    def check(self) -> SampleResult:
        """Wait for the device, then raise `SamplingError` if a row failed, or return self."""
        raise_for_statuses(self.status, "row")
        return self


def writing_to(out: SampleResult) -> AbstractContextManager[object]:
    """As `writing`, for all of a result's tensors."""
    parts = [part for part in (out, out.logprobs, out.masks) if part is not None]
    return writing(*(v for part in parts for v in vars(part).values() if isinstance(v, Tensor)))


def raise_for_statuses(status: Tensor, noun: str) -> None:
    statuses = values_of("status", status).tolist()
    if not any(statuses):
        return
    failed = {row: Status(status) for row, status in enumerate(statuses) if status}
    parts = []
    for kind, cause in _CAUSES.items():
        if rows := [row for row in failed if failed[row] == kind]:
            named = ", ".join(map(str, rows[:_ROWS_NAMED]))
            rest = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
            parts.append(f"{noun}{'s' * (len(rows) > 1)} {named}{rest}: {kind.name} ({cause})")
    raise SamplingError("no token was drawn for " + "; ".join(parts), dict(failed))
