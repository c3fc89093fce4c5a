"""Where tiles of logits come from, and where their gradients go."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface.scoring import Lists, Reading, ScoreOperations, Summary, Tile
from .job import Found, Inputs, Options, Upstream, blank_kept_logits
from .shards import reduced
from .supports import Run, Supports, upload
from .tiles import read_tile

_MOST_ROWS = 8192  # of one run. A head's gradient is rounded to its dtype once for each run.
_GPU_TILE_BYTES = 300 * 2**20
_TILE_BYTES = 96 * 2**20

Rows = slice | Tensor


@dataclass
class _Gradients:
    hidden: Tensor | None
    head: Tensor | None
    bias: Tensor | None
    begun: bool = False  # until then, `head` holds nothing, and is written rather than added to


class _Source:
    def __init__(
        self, operations: ScoreOperations, inputs: Inputs, options: Options, supports: Supports
    ) -> None:
        self.operations, self.inputs, self.options = operations, inputs, options
        self.supports, self._every_row = supports, slice(0, len(supports.sizes))

    def _of(self, rows: Rows, *tensors: Any) -> Sequence[Any]:
        """These rows of each. One run usually has them all, and even a view takes time."""
        if isinstance(rows, slice) and rows == self._every_row:
            return tensors
        return [x if x is None else x[rows] for x in tensors]

    def _tile(self, logits: Tensor, rows: Rows, **layout: Any) -> Tile:
        (temperatures,) = self._of(rows, self.inputs.temperatures)
        return Tile(logits, temperatures, self.options.scale, self.options.cap, **layout)

    def _bits(self, rows: slice | np.ndarray, first_id: int, columns: int) -> Tensor | None:
        return self.supports.bits(self.operations, rows, first_id, columns)

    def _read(self, tile: Tile, rows: Rows) -> tuple[Rows, Reading]:
        (wanted,) = self._of(rows, self.inputs.wanted)
        return rows, read_tile(self.operations, tile, wanted, self.options)

    def _collect(self, parts: Iterator[tuple[Rows, Reading]]) -> Reading:
        """Later parts overwrite earlier ones. A row that none has keeps no token."""
        whole = None
        for rows, part in parts:
            if whole is None and isinstance(rows, slice) and rows == self._every_row:
                whole = part
                continue
            whole = whole or self._nothing()
            whole.summary[rows], whole.picked[rows] = part.summary, part.picked
            if self.options.top:
                whole.picks[rows] = part.picks
        return whole or self._nothing()

    def _nothing(self) -> Reading:
        picks, dtype = self.inputs.wanted, _wide(self.inputs.source)
        picks = F.pad(picks, (0, self.options.top)) if self.options.top else picks
        summary = picks.new_zeros((len(picks), len(Summary)), dtype=dtype)
        return Reading(summary, picks, torch.full_like(picks, -math.inf, dtype=dtype))

    def _slopes(self, rows: Rows, found: Found, upstream: Upstream) -> tuple[Reading, Tensor, Any]:
        """The middle arguments of `ScoreOperations.differentiate`."""
        *reading, to_logprobs, to_entropy = self._of(rows, *found[:3], *upstream)
        return Reading(*reading), to_logprobs, to_entropy


class Logits(_Source):
    """The caller's logits, which are never copied."""

    def read(self) -> tuple[Reading, Tensor]:
        parts = (self._read(tile, rows) for rows, tile in self._tiles())
        return self._collect(parts), blank_kept_logits(self.inputs)

    def differentiate(self, found: Found, upstream: Upstream, needed: list[bool]) -> list[Tensor]:
        logits, vocab_size = self.inputs.source, self.options.vocab_size
        gradient = logits.new_empty(logits.shape)
        by_row = gradient.view(-1, logits.shape[-1])
        by_row[:, vocab_size:] = 0
        for rows, tile in self._tiles():
            slopes = self._slopes(rows, found, upstream)
            self.operations.differentiate(tile, *slopes, by_row[rows, :vocab_size])
        return [gradient]

    def _tiles(self) -> Iterator[tuple[slice, Tile]]:
        first, vocab_size = 0, self.options.vocab_size
        for matrix in _matrices(self.inputs.source[..., :vocab_size]):
            for logits in matrix.split(_MOST_ROWS):
                rows = slice(first, first := first + len(logits))
                yield rows, self._tile(logits, rows, kept=self._bits(rows, 0, vocab_size))


class Head(_Source):
    """Hidden states and a head. Narrow rows fetch their kept rows of it, and wide ones multiply."""

    def __init__(
        self, operations: ScoreOperations, inputs: Inputs, options: Options, supports: Supports
    ) -> None:
        super().__init__(operations, inputs, options, supports)
        assert inputs.head is not None
        self._hidden, self._device = inputs.source.contiguous(), inputs.source.device
        self._ids = min(options.vocab_size - options.first_id, inputs.head.shape[0])
        self._head = _part(inputs.head, slice(0, self._ids)).contiguous()
        self._bias = (
            None
            if inputs.bias is None
            else inputs.bias[: self._ids].to(self._hidden.dtype).contiguous()
        )
        self._wide = supports.wide
        size = _GPU_TILE_BYTES if self._device.type == "cuda" else _TILE_BYTES
        self._tile_size = size // self._hidden.itemsize

    def read(self) -> tuple[Reading, Tensor]:
        kept_logits = blank_kept_logits(self.inputs)
        narrow = (self._read_narrow(run, kept_logits) for run in self.supports.narrow_runs)
        return self._collect(chain(narrow, self._read_wide())), kept_logits

    def differentiate(self, found: Found, upstream: Upstream, needed: list[bool]) -> list[Tensor]:
        head, bias = self.inputs.head, self.inputs.bias
        assert head is not None
        out = _Gradients(
            hidden=torch.zeros_like(self._hidden) if needed[0] else None,
            head=head.new_empty(head.shape) if needed[1] else None,
            bias=found.picked.new_zeros(len(head)) if needed[2] else None,
        )
        for run in self.supports.narrow_runs:
            self._differentiate_narrow(run, found, upstream, out)
            out.begun = True
        has_bits = len(self._wide) and self.supports.is_masked(self._wide)  # they take memory too
        for rows in _even_parts(self._wide, _MOST_ROWS // 2 if has_bits else _MOST_ROWS):
            self._differentiate_wide(rows, found, upstream, out)
            out.begun = True
        if out.head is not None and (written := self._ids if out.begun else 0) < head.shape[0]:
            out.head[written:] = 0
        if out.hidden is not None:
            out.hidden = reduced(out.hidden, "sum", self.options.group)
        if out.bias is not None and bias is not None:
            out.bias = out.bias.to(bias.dtype)
        return [x for x in (out.hidden, out.head, out.bias) if x is not None]

    def _own(self, lists: Lists) -> Lists:
        """With rows of this rank's head for ids."""
        first_id = self.options.first_id
        return Lists(lists.ids - first_id, lists.starts) if first_id else lists

    def _read_narrow(self, run: Run, kept_logits: Tensor) -> tuple[Rows, Reading]:
        lists, (hidden,) = self._own(run.lists), self._of(run.rows, self._hidden)
        logits = _part(kept_logits, run.saved)
        self.operations.kept_logits(hidden, self._head, self._bias, lists, logits)
        if self.options.group is not None:  # all but one rank have 0
            logits.copy_(reduced(logits, "sum", self.options.group))
        return self._read(
            self._tile(logits, run.rows, lists=run.lists, longest=run.longest), run.rows
        )

    def _differentiate_narrow(
        self, run: Run, found: Found, upstream: Upstream, out: _Gradients
    ) -> None:
        operations, lists, dtype = self.operations, self._own(run.lists), self._hidden.dtype
        hidden, to_hidden = self._of(run.rows, self._hidden, out.hidden)
        logits = _part(found.kept_logits, run.saved)
        tile = self._tile(logits, run.rows, lists=run.lists, longest=run.longest)
        factors = torch.empty_like(logits, dtype=found.picked.dtype)
        operations.differentiate(tile, *self._slopes(run.rows, found, upstream), factors)
        if to_hidden is not None:
            operations.weighted_sums(self._head, dtype, lists, factors, to_hidden, False)
        if out.head is None and out.bias is None:
            return
        by_id = operations.transpose(lists, factors, self._ids)
        if out.head is not None:
            operations.weighted_sums(
                hidden, dtype, *by_id, _part(out.head, slice(0, self._ids)), out.begun
            )
        if out.bias is not None:
            ones = hidden.new_ones(len(hidden), 1)
            operations.weighted_sums(ones, dtype, *by_id, out.bias[: self._ids, None], True)

    def _read_wide(self) -> Iterator[tuple[Rows, Reading]]:
        if not len(self._wide):
            return
        head, first_id = self._head.to(self._hidden.dtype), self.options.first_id
        most = max(1, self._tile_size // self.options.shard_size)
        parts = _even_parts(self._wide, most // 128 * 128 or most)
        space = self._hidden.new_empty(len(parts[0]), _aligned(self._ids, 64))[:, : self._ids]
        for rows in parts:
            index, kept = self._index(rows), self._bits(rows, first_id, self._ids)
            logits = _project(self._hidden[index], head, self._bias, space[: len(rows)])
            yield self._read(self._tile(logits, index, first_id=first_id, kept=kept), index)

    def _differentiate_wide(
        self, rows: np.ndarray, found: Found, upstream: Upstream, out: _Gradients
    ) -> None:
        """Tiles hold many rows and few ids here, so that no float32 copy of the head is summed."""
        index, first_id = self._index(rows), self.options.first_id
        kept, hidden = self._bits(rows, first_id, self._ids), self._hidden[index]
        slopes = self._slopes(index, found, upstream)
        to_hidden = None if out.hidden is None else torch.empty_like(hidden, dtype=_wide(hidden))
        # The width bounds the ids too, if a part of the head has to be converted.
        converts = self._head.dtype != hidden.dtype or not hidden.is_cuda
        most = self._tile_size * 9 // 10 // max(len(rows), hidden.shape[1] * converts)
        step = _aligned(_even_size(self._ids, max(most, 1)), 256 if most > 2048 else 8)
        tile = self._tile(space := hidden.new_empty(len(rows), step), index)
        for start in range(0, self._ids, step):
            ids = slice(start, min(start + step, self._ids))
            head = self._head[ids].to(hidden.dtype)
            bias = None if self._bias is None else self._bias[ids]
            logits = _project(hidden, head, bias, space[:, : len(head)])
            bits = None if kept is None else kept[:, start // 8 : (start + step) // 8]
            tile = tile._replace(logits=logits, first_id=first_id + start, kept=bits)
            self.operations.differentiate(tile, *slopes, logits)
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


def _part(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows == slice(0, tensor.shape[0]) else tensor[rows]


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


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


def _even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return -(-total // -(-total // most))


def _even_parts(rows: np.ndarray, most: int) -> list[np.ndarray]:
    """Runs of at most `most`, with no short one at the end, which a matmul would be slow on."""
    if not len(rows):
        return []
    size = min(most, _aligned(_even_size(len(rows), most), 128))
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
