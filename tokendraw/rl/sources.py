"""Where tiles of logits come from, and where their gradients go."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..interface.scoring import ScoreOperations, Tile
from .job import Found, Inputs, Options, Slopes
from .shards import reduced
from .supports import Pairs, Supports, upload
from .tiles import Reading, columns_of, read_dense, read_narrow

_MOST_ROWS = 8192  # of one run. A head's gradient is rounded to its dtype once for each run.
_GPU_TILE_BYTES = 300 * 2**20
_TILE_BYTES = 96 * 2**20

Rows = slice | Tensor


def narrow_limit(device: torch.device, vocab_size: int) -> int:
    """The widest mask whose rows of the head are quicker to fetch than all are to multiply."""
    return max(64, min(vocab_size // (128 if device.type == "cuda" else 16), 4096))


@dataclass
class _Source:
    operations: ScoreOperations
    inputs: Inputs
    options: Options
    supports: Supports
    found: Found

    def _tile(self, logits: Tensor, kept: Tensor | None, rows: Rows) -> Tile:
        temperatures = self.inputs.temperatures[rows]
        return Tile(logits, kept, temperatures, self.options.scale, self.options.cap)

    def _note(self, rows: Rows, reading: Reading) -> None:
        found = self.found
        found.summary[rows], found.picks[rows], found.picked[rows] = reading


class Logits(_Source):
    """The caller's logits, which are never copied."""

    def read(self) -> None:
        for rows, tile in self._tiles():
            wanted = self.inputs.wanted[rows]
            self._note(rows, read_dense(self.operations, tile, wanted, self.options))

    def differentiate(self, slopes: Slopes, needed: list[bool]) -> list[Tensor]:
        logits, found, vocab_size = self.inputs.source, self.found, self.options.vocab_size
        gradient = logits.new_empty(len(found.picks), logits.shape[-1])
        gradient[:, vocab_size:] = 0
        for rows, tile in self._tiles():
            parts = (x[rows] for x in (slopes.terms, found.picks, found.picked, slopes.shares))
            self.operations.differentiate(tile, *parts, gradient[rows, :vocab_size])  # type: ignore[call-arg]
        return [gradient.view(logits.shape)]

    def _tiles(self) -> Iterator[tuple[slice, Tile]]:
        first, vocab_size = 0, self.options.vocab_size
        for matrix in _matrices(self.inputs.source[..., :vocab_size]):
            for logits in matrix.split(_MOST_ROWS):
                rows = slice(first, first := first + len(logits))
                yield rows, self._tile(logits, self.supports.bits(rows, 0, vocab_size), rows)


class Head(_Source):
    """Hidden states and a head. Narrow rows fetch their kept rows of it, and wide ones multiply."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*parts)  # type: ignore[arg-type]
        inputs, options = self.inputs, self.options
        assert inputs.head is not None
        self._hidden, self._device = inputs.source.contiguous(), inputs.source.device
        self._head = inputs.head[: options.vocab_size - options.first_id].contiguous()
        self._bias = None
        if inputs.bias is not None:
            self._bias = inputs.bias[: len(self._head)].to(self._hidden.dtype)
        self._limit = narrow_limit(self._device, options.vocab_size)
        self._wide = self.supports.wide_rows(self._limit)
        size = _GPU_TILE_BYTES if self._device.type == "cuda" else _TILE_BYTES
        self._tile_size = size // self._hidden.itemsize

    def read(self) -> None:
        found, wanted = self.found, self.inputs.wanted
        found.summary.zero_()
        found.picked.fill_(-math.inf)
        found.picks[:, : wanted.shape[1]] = wanted
        for pairs in self.supports.narrow_runs(self._limit):
            found.kept_logits[pairs.saved] = self._kept_logits(pairs)
            tile, ids, rows = self._narrow_tile(pairs), pairs.id_tile(), pairs.rows
            self._note(rows, read_narrow(self.operations, tile, ids, wanted[rows], self.options))
        if len(self._wide):
            self._read_wide()

    def differentiate(self, slopes: Slopes, needed: list[bool]) -> list[Tensor]:
        inputs, hidden = self.inputs, self._hidden
        assert inputs.head is not None
        to_hidden = torch.zeros_like(hidden) if needed[0] else None
        whole = inputs.head.new_empty(inputs.head.shape) if needed[1] else None
        to_bias = slopes.terms.new_zeros(len(inputs.head)) if needed[2] else None
        to_head = None if whole is None else whole[: len(self._head)]
        out = _Gradients(
            to_hidden, to_head, None if to_bias is None else to_bias[: len(self._head)]
        )
        for pairs in self.supports.narrow_runs(self._limit):
            self._differentiate_narrow(pairs, slopes, out)
            out.begun = True
        most = _MOST_ROWS // 2 if self.supports.is_masked(self._wide) else _MOST_ROWS
        for rows in _even_parts(self._wide, most):  # the bits take memory too
            self._differentiate_wide(rows, slopes, out)
            out.begun = True
        if whole is not None:
            whole[len(self._head) if out.begun else 0 :] = 0
        if to_hidden is not None:
            to_hidden = reduced(to_hidden, "sum", self.options.group)
        if to_bias is not None and inputs.bias is not None:
            to_bias = to_bias.to(inputs.bias.dtype)
        return [x for x in (to_hidden, whole, to_bias) if x is not None]

    def _own_ids(self, pairs: Pairs) -> Tensor:
        return pairs.ids - self.options.first_id if self.options.first_id else pairs.ids

    def _kept_logits(self, pairs: Pairs) -> Tensor:
        ids, hidden = self._own_ids(pairs), self._hidden[pairs.rows]
        logits = self.operations.kept_logits(hidden, self._head, ids, pairs.starts)
        if self._bias is not None:
            inside = ids.clamp(0, len(self._bias) - 1)
            logits += self._bias.index_select(0, inside).where(inside == ids, 0)
        return reduced(logits, "sum", self.options.group)  # all but one rank have 0

    def _narrow_tile(self, pairs: Pairs) -> Tile:
        logits = pairs.spread(self.found.kept_logits[pairs.saved], -math.inf)
        return self._tile(logits, None, pairs.rows)

    def _differentiate_narrow(self, pairs: Pairs, slopes: Slopes, out: "_Gradients") -> None:
        operations, found, rows = self.operations, self.found, pairs.rows
        tile, hidden, ids = self._narrow_tile(pairs), self._hidden[rows], self._own_ids(pairs)
        columns = columns_of(found.picks[rows], pairs.id_tile())
        gradient = torch.empty_like(tile.logits, dtype=slopes.terms.dtype)
        terms, shares = slopes.terms[rows], slopes.shares[rows]
        operations.differentiate(tile, terms, columns, found.picked[rows], shares, gradient)
        factors, dtype = gradient.view(-1).index_select(0, pairs.slots), hidden.dtype
        if out.hidden is not None:
            sums = out.hidden[rows]
            operations.weighted_sums(self._head, dtype, ids, factors, pairs.starts, sums, False)
        if out.head is None and out.bias is None:
            return
        # Sorting by id gives each row of the head one run to sum, in a fixed order.
        ids, order = ids.sort(stable=True)
        every = torch.arange(len(self._head) + 1, dtype=ids.dtype, device=self._device)
        by_id = pairs.owners[order].int(), factors[order], torch.searchsorted(ids, every)
        if out.head is not None:
            operations.weighted_sums(hidden, dtype, *by_id, out.head, out.begun)
        if out.bias is not None:
            ones = hidden.new_ones(len(hidden), 1)
            operations.weighted_sums(ones, dtype, *by_id, out.bias[:, None], True)

    def _read_wide(self) -> None:
        head, first_id = self._head.to(self._hidden.dtype), self.options.first_id
        most = max(1, self._tile_size // self.options.shard_size)
        parts = _even_parts(self._wide, most // 128 * 128 or most)
        space = self._hidden.new_empty(len(parts[0]), _aligned(len(head), 64))
        for rows in parts:
            index = self._index(rows)
            logits = _project(
                self._hidden[index], head, self._bias, space[: len(rows), : len(head)]
            )
            tile = self._tile(logits, self.supports.bits(rows, first_id, len(head)), index)
            wanted = self.inputs.wanted[index]
            self._note(index, read_dense(self.operations, tile, wanted, self.options))

    def _differentiate_wide(self, rows: np.ndarray, slopes: Slopes, out: "_Gradients") -> None:
        """Tiles hold many rows and few ids here, so that no float32 copy of the head is summed."""
        index, vocab_size, first_id = self._index(rows), len(self._head), self.options.first_id
        kept, hidden = self.supports.bits(rows, first_id, vocab_size), self._hidden[index]
        whole = self._tile(hidden, kept, index)
        terms, shares = slopes.terms[index], slopes.shares[index]
        picks, picked = self.found.picks[index] - first_id, self.found.picked[index]
        to_hidden = None if out.hidden is None else torch.zeros_like(hidden, dtype=terms.dtype)
        # The ids are bounded by the width too, as a part of the head may have to be converted.
        most = self._tile_size * 9 // 10 // max(hidden.shape)
        step = _aligned(-(-vocab_size // -(-vocab_size // max(most, 1))), 256 if most > 2048 else 8)
        space = hidden.new_empty(len(rows), step)
        for start in range(0, vocab_size, step):
            ids = slice(start, start + step)
            head = self._head[ids].to(hidden.dtype)
            bias = None if self._bias is None else self._bias[ids]
            logits = _project(hidden, head, bias, space[:, : len(head)])
            bits = None if kept is None else kept[:, start // 8 : (start + step) // 8]
            tile = whole._replace(logits=logits, kept=bits)
            self.operations.differentiate(tile, terms, picks - start, picked, shares, logits)
            if to_hidden is not None:
                _multiply(logits, head, to_hidden, start > 0)
            if out.head is not None:
                _multiply(logits.T, hidden, out.head[ids], out.begun)
            if out.bias is not None:
                out.bias[ids] += logits.sum(0, dtype=out.bias.dtype)
        if out.hidden is not None and to_hidden is not None:
            del space, logits, tile
            out.hidden[index] = to_hidden.to(hidden.dtype)

    def _index(self, rows: np.ndarray) -> Rows:
        if rows[-1] - rows[0] == len(rows) - 1:
            return slice(int(rows[0]), int(rows[-1]) + 1)
        return upload(rows, self._device)


@dataclass
class _Gradients:
    hidden: Tensor | None
    head: Tensor | None
    bias: Tensor | None
    begun: bool = False  # until then, `head` holds nothing, and is written rather than added to


def _matrices(logits: Tensor) -> Iterator[Tensor]:
    """Views of the rows in turn. Flattening would copy a slice such as `logits[:, :-1]`."""
    axes = [axis for axis in zip(logits.shape[:-1], logits.stride(), strict=False) if axis[0] > 1]
    if all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes)):
        yield logits.view(-1, logits.shape[-1])
        return
    for part in logits:
        yield from _matrices(part)


def _aligned(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _even_parts(rows: np.ndarray, most: int) -> list[np.ndarray]:
    """Runs of at most `most`, with no short one at the end, which a matmul would be slow on."""
    if not len(rows):
        return []
    size = min(most, _aligned(-(-len(rows) // -(-len(rows) // most)), 128))
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def _project(hidden: Tensor, head: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(hidden, head.T, out=out)
    return torch.addmm(bias, hidden, head.T, out=out)


def _multiply(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """Write or add `left @ right` to `out`, with no rounding to a narrower dtype on the way."""
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(add))
    elif out.is_cuda and out.dtype == torch.float32:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(add))
