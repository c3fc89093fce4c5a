"""Tentative tokens, and how a batch's rows stand among them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .tensors import check_tensor, leading_size


@dataclass(frozen=True, kw_only=True, eq=False)
class Drafts:
    """Tokens that are not committed yet. All tensors are int64 and are read at each call.

    A row at depth d has its request's first d drafts at the end of its history, and its step
    counts them. There, an id outside the vocabulary stands for the nearest one inside.

    Attributes:
        tokens: [requests, width].
        owners: [rows], each row's request, as an index into `tokens`.
        depths: [rows].
        first_rows: [requests]. To verify, a request has rows at depths 0 to its count, in a run.
            None in a batch that only samples ahead.
        counts: [requests], how many of a request's `tokens` to verify. None likewise.
    """

    tokens: Tensor
    owners: Tensor
    depths: Tensor
    first_rows: Tensor | None = None
    counts: Tensor | None = None

    def __post_init__(self) -> None:
        requests, rows = leading_size("drafts", self.tokens), leading_size("owners", self.owners)
        if self.tokens.ndim != 2 or 0 in self.tokens.shape:
            shape = list(self.tokens.shape)
            raise ValueError(f"drafts have shape {shape}, not [requests, width] with neither 0")
        device = self.owners.device
        check_tensor("drafts", self.tokens, torch.int64, tuple(self.tokens.shape), device)
        check_tensor("owners", self.owners, torch.int64, (rows,), device)
        check_tensor("depths", self.depths, torch.int64, (rows,), device)
        if self.first_rows is not None or self.counts is not None:
            check_tensor("first_rows", self.first_rows, torch.int64, (requests,), device)
            check_tensor("counts", self.counts, torch.int64, (requests,), device)
