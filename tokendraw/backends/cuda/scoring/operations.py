"""Launches the scoring kernels. A masked pass takes 2 ms, so the host's every step counts."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ....interface.scoring import Lists, Reading, Summary, Tile
from .backward import differentiate_kernel
from .forward import finish_kernel, pack_kernel, pick_kernel, summarize_kernel
from .products import kept_logits_kernel, transpose_kernel, weighted_sums_kernel
from .rows import PICKS

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_NARROW = 2048  # one warp takes a row of up to this many logits, or a list
_MOST_KEYS = 4096

# By all that Triton could specialize on: the scalars, and the tensors' dtypes and alignment.
_compiled: dict[tuple[Any, ...], Any] = {}


@dataclass
class Tuning:
    """Chosen on an H200, at a width of 4,096."""

    softmax: tuple[int, int] = (512, 8)  # lanes, warps
    dots: tuple[int, int, int] = (2, 4096, 4)  # pairs, block, warps
    dot_shares: int = 4
    sums: tuple[int, int] = (4, 1024)  # pairs, block
    long_sums: tuple[int, int] = (32, 256)
    longest: int = 128


TUNING = Tuning()


class CudaScoring:
    """`ScoreOperations`. Nothing here waits for the device."""

    def pack(self, lists: Lists, first_id: int, columns: int, out: Tensor) -> None:
        _launch(pack_kernel, (out.shape[0],), 4, *lists, first_id, columns, out, 512)

    def pick(self, tile: Tile, ids: Tensor) -> Tensor:
        (rows, count), picked = ids.shape, torch.empty_like(ids, dtype=torch.float32)
        grid = rows, -(-count // PICKS.value)
        _launch(pick_kernel, grid, 1, *_place(tile), ids, count, picked)
        return picked

    def summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        rows, (lanes, warps) = tile.temperatures.shape[0], _layout(tile)
        summary = tile.temperatures.new_empty((rows, len(Summary)))
        arguments = *_place(tile), *tile[1:4], pivots, maxima, summary, lanes
        _launch(summarize_kernel, (rows,), warps, *arguments)
        return summary

    def finish(
        self, reading: Reading, temperatures: Tensor, scale: float, cap: float | None, ids: int
    ) -> tuple[Tensor, Tensor]:
        rows, count = reading.picks.shape
        out = torch.empty_like(reading.picked), torch.empty_like(temperatures)
        _launch(finish_kernel, (rows,), 1, *reading, count, temperatures, scale, cap, ids, *out)
        return out

    def differentiate(
        self,
        tile: Tile,
        reading: Reading,
        to_logprobs: Tensor,
        to_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        (rows, count), (lanes, warps) = reading.picks.shape, _layout(tile)
        arguments = *_place(tile), *tile[1:4], *reading, count, to_logprobs, to_entropy
        _launch(differentiate_kernel, (rows,), warps, *arguments, out, out.stride(0), lanes)

    def kept_logits(
        self, hidden: Tensor, head: Tensor, bias: Tensor | None, lists: Lists, out: Tensor
    ) -> None:
        (rows, width), (pairs, block, warps) = hidden.shape, TUNING.dots
        arguments = hidden, head, head.shape[0], bias, *lists, out, width, pairs, _fit(block, width)
        _launch(kept_logits_kernel, (rows, TUNING.dot_shares), warps, *arguments)

    def transpose(self, lists: Lists, factors: Tensor, ids: int) -> tuple[Lists, Tensor]:
        pairs, rows = factors.shape[0], lists.starts.shape[0] - 1
        by_id = Lists(torch.empty_like(lists.ids), lists.starts.new_empty(ids + 1))
        moved, grid = torch.empty_like(factors), (max(pairs, ids) // 256 + 1,)
        arguments = *lists.ids.sort(stable=True), pairs, lists.starts, rows, factors, ids
        _launch(transpose_kernel, grid, 4, *arguments, *by_id, moved, 256)
        return by_id, moved

    def weighted_sums(
        self,
        table: Tensor,
        dtype: torch.dtype,
        lists: Lists,
        factors: Tensor,
        out: Tensor,
        add: bool,
    ) -> None:
        (rows, width), longest = out.shape, TUNING.longest
        long, short = (
            (pairs, _fit(size, width)) for pairs, size in (TUNING.long_sums, TUNING.sums)
        )
        first = -(-factors.shape[0] // longest) * -(-width // long[1])
        grid = (first + rows * -(-width // short[1]),)
        arguments = (
            table,
            table.shape[0],
            *lists,
            factors,
            out,
            rows,
            longest,
            first,
            _DTYPES[dtype],
        )
        _launch(weighted_sums_kernel, grid, 1, *arguments, add, width, *long, *short)


def _launch(kernel: Any, grid: tuple[int, ...], warps: int, *arguments: Any) -> None:
    """Triton's dispatch outlasts most of these kernels, so arguments like earlier ones skip it."""
    if not grid[0]:
        return
    index = arguments[0].get_device()
    if index >= 0 and index != torch.cuda.current_device():  # Triton takes the current one
        with torch.cuda.device(index):
            return _launch(kernel, grid, warps, *arguments)
    values, kinds = list(arguments), list(arguments)
    for place, tensor in enumerate(arguments):
        if isinstance(tensor, Tensor):
            values[place] = address = tensor.data_ptr()
            kinds[place] = tensor.dtype, address % 16
    if compiled := _compiled.get(key := (kernel.fn, index, warps, *kinds)):
        compiled[(*grid, 1, 1)[:3]](*values)  # it would check a tensor with the driver, slowly
        return
    if len(_compiled) >= _MOST_KEYS:
        _compiled.clear()
    # Triton 3.9 warns unless fusion is named. The interpreter returns None.
    _compiled[key] = kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=True)


def _fit(block: int, width: int) -> int:
    return min(block, 1 << (width - 1).bit_length())


def _place(tile: Tile) -> tuple[Any, ...]:
    """The kernels' first nine arguments."""
    logits, kept = tile.logits, tile.kept
    if tile.lists is not None:
        return logits, 0, 1, 0, 0, None, 0, *tile.lists
    masks = kept, 0 if kept is None else kept.stride(0)
    return logits, *logits.stride(), logits.shape[1], tile.first_id, *masks, None, None


def _layout(tile: Tile) -> tuple[int, int]:
    return TUNING.softmax if tile.lists is None and tile.logits.shape[1] > _NARROW else (32, 1)
