"""What a call to a sampler gives back."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from .errors import SamplingError
from .tensors import check_tensor, leading_size


class Status(IntEnum):
    """How a row went. INVALID outranks NAN, which outranks EMPTY. A failed row has token 0."""

    OK = 0
    NAN = 1
    EMPTY = 2
    INVALID = 3


_CAUSES = {
    Status.NAN: "a logit is NaN",
    Status.EMPTY: "every logit is -inf",
    Status.INVALID: "a setting, slot or step is out of range",
}
_ROWS_NAMED = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleResult:
    """One token and one status for each row, on the logits' device.

    Attributes:
        tokens: int64 [rows], always in range.
        status: int32 [rows], values of `Status`.
    """

    tokens: Tensor
    status: Tensor

    def __post_init__(self) -> None:
        shape = (leading_size("tokens", self.tokens),)
        check_tensor("tokens", self.tokens, torch.int64, shape, self.tokens.device)
        check_tensor("status", self.status, torch.int32, shape, self.tokens.device)

    @classmethod
    def empty(cls, rows: int, device: str | torch.device) -> SampleResult:
        """An unfilled result, to pass as `out`."""
        return cls(
            tokens=torch.empty(rows, dtype=torch.int64, device=device),
            status=torch.empty(rows, dtype=torch.int32, device=device),
        )

    def check(self) -> SampleResult:
        """Wait for the device, then raise `SamplingError` if a row failed, or return self."""
        statuses = self.status.tolist()
        if not any(statuses):
            return self
        failed = {row: Status(status) for row, status in enumerate(statuses) if status}
        parts = []
        for status, cause in _CAUSES.items():
            if rows := [row for row in failed if failed[row] == status]:
                named = ", ".join(map(str, rows[:_ROWS_NAMED]))
                rest = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
                parts.append(f"row{'s' * (len(rows) > 1)} {named}{rest}: {status.name} ({cause})")
        raise SamplingError("no token was drawn for " + "; ".join(parts), dict(failed))
