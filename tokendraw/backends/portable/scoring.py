"""The operations of `score` and `score_hidden` in torch ops, a few rows at a time."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...interface.limits import GROUP
from ...interface.masks import unpack_masks
from ...interface.scoring import LEAST_LEVEL, Summary, Tile, levels_of, runs


class TorchScoring:
    """`ScoreOperations` for any device. It also takes float64, and then works in that."""

    def summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        logits = tile.logits
        summary = logits.new_zeros(len(logits), len(Summary), dtype=_wide(logits))
        for rows, values in _chunks(tile):
            out, (peaks, first) = summary[rows], values.max(1, keepdim=True)
            levels = _levels(tile, rows, values, peaks)
            weights = levels.exp()
            out[:, Summary.PEAK], out[:, Summary.FIRST] = peaks[:, 0], first[:, 0]
            out[:, Summary.MASS] = weights.sum(1).masked_fill_(peaks[:, 0].isnan(), math.nan)
            out[:, Summary.MOMENT] = weights.mul_(levels).sum(1)
            if pivots is not None:
                logit, column = pivots[rows].split(1, 1)
                earlier = torch.arange(values.shape[1], device=values.device) < column
                out[:, Summary.AHEAD] = ((values > logit) | (values == logit) & earlier).sum(1)
            if maxima is not None:
                padded = F.pad(values, (0, -values.shape[1] % GROUP), value=-math.inf)
                maxima[rows] = padded.unflatten(1, (-1, GROUP)).amax(2)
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
        inside = columns.clamp(0, out.shape[1] - 1)
        upstream = upstream.masked_fill(inside != columns, 0)
        for rows, values in _chunks(tile):
            peaks, a, b = terms[rows].split(1, 1)
            levels = _levels(tile, rows, values, peaks)
            slopes = levels.exp().mul_(levels.mul_(-b).sub_(a))
            # One pick at a time, as a device may add repeated columns in any order.
            for column, share in zip(inside[rows].T, upstream[rows].T, strict=True):
                slopes.scatter_add_(1, column[:, None], share[:, None])
            flat = slopes == 0
            if tile.cap is not None:
                slopes.mul_(1 - (values * (tile.scale / tile.cap)).tanh_().square_())
            out[rows] = slopes.mul_(tile.scale / tile.temperatures[rows, None]).masked_fill_(
                flat, 0
            )

    def kept_logits(self, hidden: Tensor, head: Tensor, ids: Tensor, starts: Tensor) -> Tensor:
        logits = hidden.new_empty(len(ids), dtype=_wide(hidden))
        owners = torch.repeat_interleave(starts.diff(), output_size=len(ids))
        size = max(1, _chunk_size(hidden) // hidden.shape[1])
        for out, rows, some in zip(*(x.split(size) for x in (logits, owners, ids)), strict=True):
            inside = some.clamp(0, len(head) - 1)
            products = head[inside].to(hidden.dtype).to(out.dtype).mul_(hidden[rows])
            out.copy_(products.sum(1).masked_fill_(inside != some, 0))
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
        bounds, size = starts.cpu().numpy(), max(1, _chunk_size(table) // table.shape[1])
        for rows in runs(bounds, size, size):
            run = slice(bounds[rows.start], bounds[rows.stop])
            inside = ids[run].clamp(0, len(table) - 1)
            unused = (inside != ids[run]) | (factors[run] == 0)
            parts = (table[inside].to(dtype) * factors[run, None]).masked_fill_(unused[:, None], 0)
            every = torch.arange(len(parts), device=parts.device)
            sums = F.embedding_bag(every, parts, starts[rows] - run.start, mode="sum")
            out[rows] = sums.add_(out[rows]) if add else sums


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _chunk_size(tensor: Tensor) -> int:
    """Bounds the temporaries. A CPU wants them in its cache, and other devices want few ops."""
    return 2**18 if tensor.is_cpu else 2**23


def _chunks(tile: Tile) -> Iterator[tuple[slice, Tensor]]:
    """Each run of rows, widened, with -inf for the tokens that are not kept."""
    count, columns = tile.logits.shape
    size = max(1, _chunk_size(tile.logits) // columns)
    for first in range(0, count, size):
        rows = slice(first, first + size)
        values = tile.logits[rows].to(_wide(tile.logits))
        if tile.kept is not None:
            values = values.where(unpack_masks(tile.kept[rows], columns), -math.inf)
        yield rows, values


def _levels(tile: Tile, rows: slice, values: Tensor, peaks: Tensor) -> Tensor:
    levels = levels_of(values, peaks, tile.temperatures[rows, None], tile.scale, tile.cap)
    return levels.clamp_(min=LEAST_LEVEL)
