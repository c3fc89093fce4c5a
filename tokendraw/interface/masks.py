"""The supports that tokens were drawn from, as they stand on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .checks import check_integer
from .limits import MAX_DRAFTS, MAX_VOCAB_SIZE
from .memory import values_of
from .tensors import check_tensor, leading_size


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingMasks:
    """Each row's kept tokens. A row that failed, is padding or is an unused slot has none.

    Attributes:
        counts: int32 [rows].
        token_ids: int32 [rows, width]. The lowest kept ids in ascending order, and then -1s.
        packed: uint8 [rows, ceil(vocab_size / 8)]. Token t is bit t % 8 of byte t // 8. It is
            always filled in, and is the only whole record of a row whose count passes the width.
        rows_per_request: Rows are fixed slots, this many in a run for each request.
    """

    counts: Tensor
    token_ids: Tensor
    packed: Tensor
    vocab_size: int
    rows_per_request: int = 1

    def __post_init__(self) -> None:
        rows, device = leading_size("counts", self.counts), self.counts.device
        check_integer("vocab_size", self.vocab_size, 1, MAX_VOCAB_SIZE)
        check_integer("rows_per_request", self.rows_per_request, 1, MAX_DRAFTS + 1)
        if rows % self.rows_per_request:
            raise ValueError(f"{rows} rows are not a multiple of {self.rows_per_request=}")
        width = self.token_ids.shape[-1]
        check_tensor("counts", self.counts, torch.int32, (rows,), device)
        check_tensor("token_ids", self.token_ids, torch.int32, (rows, width), device)
        check_tensor("packed", self.packed, torch.uint8, (rows, -(-self.vocab_size // 8)), device)

    @classmethod
    def empty(
        cls,
        rows: int,
        device: str | torch.device,
        vocab_size: int,
        width: int,
        rows_per_request: int = 1,
    ) -> SamplingMasks:
        """Unfilled masks. They are never wider than the vocabulary."""
        # Some devices can hold uint8 only as a view.
        packed = torch.empty(rows, -(-vocab_size // 8), dtype=torch.int8, device=device)
        return cls(
            counts=torch.empty(rows, dtype=torch.int32, device=device),
            token_ids=torch.empty(rows, min(width, vocab_size), dtype=torch.int32, device=device),
            packed=packed.view(torch.uint8),
            vocab_size=vocab_size,
            rows_per_request=rows_per_request,
        )

    @classmethod
    def cat(cls, chunks: Sequence[SamplingMasks]) -> SamplingMasks:
        """The rows of each chunk in turn. Raises `ValueError` if their layouts differ."""
        layouts = {
            f"vocab_size={chunk.vocab_size}, width={chunk.token_ids.shape[1]}, "
            f"rows_per_request={chunk.rows_per_request} on {chunk.counts.device}"
            for chunk in chunks
        }
        if len(layouts) != 1:
            raise ValueError(f"give one or more chunks of one layout, not of {sorted(layouts)}")
        counts, token_ids, packed = map(torch.cat, zip(*map(mask_values, chunks), strict=True))
        return cls(
            counts=counts,
            token_ids=token_ids,
            packed=packed,
            vocab_size=chunks[0].vocab_size,
            rows_per_request=chunks[0].rows_per_request,
        )

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> SamplingMasks:
        """These rows, each as a request of its own."""
        counts, token_ids, packed = mask_values(self)
        index = torch.arange(len(counts), device=counts.device)[rows].flatten()
        counts, token_ids, packed = counts[index], token_ids[index], packed[index]
        return replace(self, counts=counts, token_ids=token_ids, packed=packed, rows_per_request=1)

    __iter__ = None  # indexing alone would make it pass for a sequence

    def to(self, device: str | torch.device) -> SamplingMasks:
        counts, token_ids, packed = (tensor.to(device) for tensor in mask_values(self))
        return replace(self, counts=counts, token_ids=token_ids, packed=packed)

    def to_dense(self) -> Tensor:
        """bool [rows, vocab_size], True where a token was kept."""
        return unpack_masks(values_of("masks.packed", self.packed), self.vocab_size)

    def tolist(self) -> list[list[int]]:
        """Each row's kept ids in ascending order, as plain lists. It waits for the device."""
        counts, token_ids, packed = mask_values(self)
        listed, width = token_ids.tolist(), token_ids.shape[1]
        return [
            listed[row][:count] if count <= width else kept_ids(packed[row].cpu()).tolist()
            for row, count in enumerate(counts.tolist())
        ]


def mask_values(masks: SamplingMasks) -> list[Tensor]:
    """Its counts, ids and bits, fit to be read. Or `ValueError`."""
    names = ("counts", "token_ids", "packed")
    return [values_of(f"masks.{name}", getattr(masks, name)) for name in names]


def kept_ids(packed_row: Tensor | np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.asarray(packed_row), bitorder="little"))


def unpack_masks(packed: Tensor, vocab_size: int) -> Tensor:
    shifts = torch.arange(8, dtype=torch.int32, device=packed.device)
    bits = packed.int()[:, :, None] & 1 << shifts
    return bits.flatten(1)[:, :vocab_size] != 0


def write_masks(kept: Tensor, counts: Tensor, token_ids: Tensor, packed: Tensor) -> None:
    """Fill in rows of a `SamplingMasks` from bool [rows, vocab_size], with static shapes."""
    rows, vocab_size = kept.shape
    width, device = token_ids.shape[1], kept.device
    flags = kept.int()
    running = flags.cumsum(1, dtype=torch.int32)
    counts.copy_(running[:, -1])
    wanted = torch.arange(1, width + 1, dtype=torch.int32, device=device).repeat(rows, 1)
    found = torch.searchsorted(running, wanted, out_int32=True)
    token_ids.copy_(found.masked_fill(found == vocab_size, -1))
    bits = torch.nn.functional.pad(flags, (0, -vocab_size % 8)).view(rows, packed.shape[1], 8)
    shifts = torch.arange(8, dtype=torch.int32, device=device)
    packed.copy_((bits << shifts).sum(2, dtype=torch.int32))
