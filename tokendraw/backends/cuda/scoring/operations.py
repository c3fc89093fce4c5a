"""Launches the scoring kernels."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....interface.scoring import Summary, Tile
from .products import kept_logits_kernel, weighted_sums_kernel
from .softmax import differentiate_kernel, summarize_kernel

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_NARROW = 2048  # one warp takes a row of up to this many logits


@dataclass
class Tuning:
    """Chosen on an H100, at a width of 4,096."""

    softmax: tuple[int, int] = (512, 8)  # lanes, warps
    dots: tuple[int, int, int] = (8, 512, 4)  # pairs, block, warps
    sums: tuple[int, int, int, bool] = (4, 1024, 4, True)  # pairs, block, warps, by block
    long_sums: tuple[int, int, int, bool] = (16, 256, 1, False)
    long_run: int = 256


TUNING = Tuning()


class CudaScoring:
    """`ScoreOperations`. Nothing here waits for the device."""

    def summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        rows = len(tile.logits)
        summary = tile.logits.new_empty(rows, len(Summary), dtype=torch.float32)
        with _on(summary):
            summarize_kernel[(rows,)](*_fields(tile), pivots, maxima, summary, **_layout(tile))
        return summary

    def differentiate(
        self,
        tile: Tile,
        terms: Tensor,
        columns: Tensor,
        picked: Tensor,
        upstream: Tensor,
        out: Tensor,
    ) -> None:
        picks = columns, picked, upstream, columns.shape[1]
        with _on(out):
            differentiate_kernel[(len(out),)](
                *_fields(tile), terms, *picks, out, out.stride(0), **_layout(tile)
            )

    def kept_logits(self, hidden: Tensor, head: Tensor, ids: Tensor, starts: Tensor) -> Tensor:
        logits = hidden.new_empty(len(ids), dtype=torch.float32)
        (rows, width), (pairs, block, warps) = hidden.shape, TUNING.dots
        block = min(block, triton.next_power_of_2(width))
        with _on(logits):
            kept_logits_kernel[(rows,)](
                hidden, head, len(head), ids, starts, logits, width, pairs, block, num_warps=warps
            )
        return logits

    def weighted_sums(
        self,
        table: Tensor,
        dtype: torch.dtype,
        ids: Tensor,
        factors: Tensor,
        starts: Tensor,
        out: Tensor,
        add: bool,
    ) -> None:
        def launch(listed: Tensor | None, longest: int, tuning: tuple[int, int, int, bool]) -> None:
            (pairs, block, warps, by_block), width = tuning, table.shape[1]
            block = min(block, triton.next_power_of_2(width))
            count = len(out if listed is None else listed)
            weighted_sums_kernel[(count * triton.cdiv(width, block),)](
                *(table, len(table), ids, factors, starts, listed, longest, count, out),
                *(_DTYPES[dtype], add, width, pairs, block, by_block),
                num_warps=warps,
            )

        # A common token's run is thousands long, and would finish last if summed as the rest are.
        with _on(out):
            if most := min(len(out), len(ids) // (TUNING.long_run + 1)):
                long = torch.nonzero_static(starts.diff() > TUNING.long_run, size=most)
                launch(long, len(ids), TUNING.long_sums)
            launch(None, TUNING.long_run, TUNING.sums)


def _on(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device."""
    return torch.cuda.device(tensor.get_device())


def _fields(tile: Tile) -> tuple[Any, ...]:
    logits, kept = tile.logits, tile.kept
    masks = kept, 0 if kept is None else kept.stride(0)
    return logits, *logits.stride(), logits.shape[1], *masks, *tile[2:]


def _layout(tile: Tile) -> dict[str, int]:
    lanes, warps = (32, 1) if tile.logits.shape[1] <= _NARROW else TUNING.softmax
    return {"LANES": lanes, "num_warps": warps}
