"""The logprobs that come with a result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .config import SamplerConfig
from .memory import values_of
from .tensors import check_tensor, leading_size

_LOWEST = -9999.0  # JSON has no -inf, and OpenAI's and vLLM's answers use this for it


@dataclass(frozen=True, kw_only=True, eq=False)
class Logprobs:
    """Natural logarithms, in the config's `logprobs_mode`.

    Entries that hold nothing are -1 and -inf. A row that failed, is padding or did not ask has
    only such entries, NaN for `chosen` and `entropy`, and rank 0.

    Attributes:
        chosen: float32 [rows], of the drawn token.
        rank: int32 [rows], its place in the order, from 1; 0 if its logprob is -inf. In vLLM's
            modes, all the tokens that tie with it come first.
        top_ids: int32 [rows, max_logprobs], likeliest first and lower id first among equals.
        top: float32 [rows, max_logprobs].
        named: float32 [rows, max_logprob_token_ids], of the request's `logprob_token_ids`.
        entropy: float32 [rows], if the config lists "entropy".
    """

    chosen: Tensor
    rank: Tensor
    top_ids: Tensor
    top: Tensor
    named: Tensor
    entropy: Tensor | None = None

    def __post_init__(self) -> None:
        rows, device = leading_size("chosen", self.chosen), self.chosen.device
        check_tensor("chosen", self.chosen, torch.float32, (rows,), device)
        check_tensor("rank", self.rank, torch.int32, (rows,), device)
        check_tensor("top", self.top, torch.float32, (rows, self.top.shape[-1]), device)
        check_tensor("top_ids", self.top_ids, torch.int32, tuple(self.top.shape), device)
        check_tensor("named", self.named, torch.float32, (rows, self.named.shape[-1]), device)
        if self.entropy is not None:
            check_tensor("entropy", self.entropy, torch.float32, (rows,), device)

    @classmethod
    def empty(cls, rows: int, device: str | torch.device, config: SamplerConfig) -> Logprobs:
        def empty(*width: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(rows, *width, dtype=dtype, device=device)

        return cls(
            chosen=empty(),
            rank=empty(dtype=torch.int32),
            top_ids=empty(config.max_logprobs, dtype=torch.int32),
            top=empty(config.max_logprobs),
            named=empty(config.max_logprob_token_ids),
            entropy=empty() if "entropy" in config.features else None,
        )

    def finite_chosen(self) -> Tensor:
        """A copy of `chosen` with 0 for NaN and -inf, which no loss mask could multiply away."""
        return values_of("chosen", self.chosen).nan_to_num(0.0, 0.0, 0.0)

    def tolist(self) -> list[dict[str, Any] | None]:
        """For each row, its fields as strict JSON can hold them, or None if it holds nothing.

        It waits for the device.
        """
        names = ["chosen", "rank", "top_ids", "top", "named"]
        names += [] if self.entropy is None else ["entropy"]
        columns = [values_of(name, getattr(self, name)).tolist() for name in names]
        return [_plain(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def _plain(row: dict[str, Any]) -> dict[str, Any] | None:
    if math.isnan(row["chosen"]):
        return None
    row["top_ids"] = [token for token in row["top_ids"] if token >= 0]
    row["top"] = list(map(_finite, row["top"][: len(row["top_ids"])]))
    row["named"] = list(map(_finite, row["named"]))
    return row | {name: _finite(row[name]) for name in ("chosen", "entropy") if name in row}


def _finite(value: float) -> float | None:
    return None if math.isnan(value) else max(value, _LOWEST)
