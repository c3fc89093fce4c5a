"""Binds tensors to the scoring kernels, and runs those on torch's number of threads."""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ....interface.limits import GROUP
from ....interface.scoring import Lists, Summary, Tile
from ...portable.scoring import TorchScoring
from .. import variants, workers
from ..binding import data
from ..cache import compile_cached
from ..kernels.records import Row
from ..simd.structs import address
from . import products, softmax
from .vectors import Matrix, Work

_VALUES_PER_THREAD = 2**19  # with fewer, waking a thread takes as long as the work it saves
_ROW_BYTES = -(-ctypes.sizeof(Row) // 64) * 64  # type: ignore[arg-type]


class CpuScoring(TorchScoring):
    """`ScoreOperations`. A soft cap's softmax, and what has to end in float16, take torch ops."""

    def weighted_sums(
        self,
        table: Tensor,
        dtype: torch.dtype,
        lists: Lists,
        factors: Tensor,
        out: Tensor,
        add: bool,
    ) -> None:
        if torch.float16 in (dtype, out.dtype):
            return super().weighted_sums(table, dtype, lists, factors, out, add)
        work = _product_work(table, dtype, out, lists, factors=data(factors), add=add)
        _run(products.weighted_sums, work, len(factors) * table.shape[1] + out.numel())

    def _dot_products(self, hidden: Tensor, head: Tensor, lists: Lists) -> Tensor:
        if head.dtype != hidden.dtype == torch.float16:
            return super()._dot_products(hidden, head, lists)
        logits = torch.empty_like(lists.ids, dtype=torch.float32)
        work = _product_work(head, hidden.dtype, hidden, lists, results=data(logits))
        _run(products.kept_logits, work, len(logits) * head.shape[1])
        return logits

    def _summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        if tile.cap is not None:
            return super()._summarize(tile, pivots, maxima)
        summary = tile.logits.new_empty(len(tile.logits), len(Summary), dtype=torch.float32)
        work = _tile_work(tile, pivots=data(pivots), maxima=data(maxima), results=data(summary))
        _run(softmax.summarize, work, tile.logits.numel())
        return summary

    def _write_slopes(
        self, tile: Tile, terms: Tensor, columns: Tensor, shares: Tensor, out: Tensor
    ) -> None:
        if tile.cap is not None or out.dtype == torch.float16:
            return super()._write_slopes(tile, terms, columns, shares, out)
        terms, columns, shares = terms.contiguous(), columns.contiguous(), shares.contiguous()
        work = _tile_work(tile, other=_matrix(out), terms=data(terms), picks=columns.shape[1])
        work.columns, work.upstream = data(columns), data(shares)
        _run(softmax.differentiate, work, out.numel())


def _matrix(tensor: Tensor) -> Matrix:
    size, read = tensor.itemsize, variants.reader(tensor.dtype).read.address
    layout = *tensor.shape, tensor.stride(0) * size, tensor.stride(1), size
    return Matrix(tensor.data_ptr(), *layout, read)  # type: ignore[call-arg]


def _tile_work(tile: Tile, **fields: Any) -> Work:
    fields |= {"source": _matrix(tile.logits), "temperatures": data(tile.temperatures)}
    if tile.kept is not None:
        fields |= {"kept": data(tile.kept), "kept_stride": tile.kept.stride(0)}
    return Work(scale=tile.scale, **fields)  # type: ignore[call-arg]


def _product_work(
    table: Tensor, dtype: torch.dtype, other: Tensor, lists: Lists, **fields: Any
) -> Work:
    fields |= {"source": _matrix(table), "other": _matrix(other)}
    fields |= {"ids": data(lists.ids), "starts": data(lists.starts)}
    return Work(rounds=table.dtype != dtype == torch.bfloat16, **fields)  # type: ignore[call-arg]


def _run(source: Callable[[int, int], None], work: Work, values: int) -> None:
    threads = max(1, min(torch.get_num_threads(), values // _VALUES_PER_THREAD))
    work.vector_bytes = -(-work.source.columns // GROUP) * GROUP * 4
    work.thread_bytes = _ROW_BYTES + 2 * work.vector_bytes
    scratch, next_row = np.empty(threads * work.thread_bytes + 64, np.uint8), ctypes.c_int64()
    work.scratch, work.next_row = -(-scratch.ctypes.data // 64) * 64, address(next_row)
    workers.run(_kernel(source), (address(work),), threads)


@cache
def _kernel(source: Callable[[int, int], None]) -> Any:
    """`compile_cached` watches the sampler's sources, so the name stands for the rest."""
    package = files("tokendraw")
    own = package / "backends" / "cpu" / "scoring"
    paths = [own / f"{name}.py" for name in ("vectors", "softmax", "products")]
    text = b"".join(path.read_bytes() for path in [*paths, package / "interface" / "scoring.py"])
    name = f"{source.__name__}_{hashlib.sha256(text).hexdigest()[:16]}"
    return compile_cached(numba.njit, source, name, nogil=True)
