"""Reads one tile of whole rows: its summary, the wanted logits, the rank and the top ids."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface.limits import GROUP
from ..interface.scoring import LEAST_LEVEL, ScoreOperations, Summary, Tile, levels_of
from .job import Options
from .shards import gathered, reduced

_MOST_CANDIDATES = 2**21  # bounds the temporaries of the search for the top ids

Reading = tuple[Tensor, Tensor, Tensor]  # as `Found.summary`, `picks` and `picked`


def read_dense(
    operations: ScoreOperations, tile: Tile, wanted: Tensor, options: Options
) -> Reading:
    """The tile's columns are the ids from `options.first_id` on. Other ranks hold the rest."""
    columns, group = wanted - options.first_id, options.group
    picked = reduced(_logits_at(tile, columns), "max", group)
    summary, top, top_logits = _read(operations, tile, columns, picked, options)
    if group is not None:
        summary[:, Summary.FIRST] += options.first_id
        summary = _merged(gathered(summary, group), tile)
    if not options.top:
        return summary, wanted, picked
    if group is not None:
        parts = (gathered(x, group) for x in (top + options.first_id, top_logits))
        top, top_logits = _best(*(x.transpose(0, 1).flatten(1) for x in parts), options.top)
    return summary, torch.cat([wanted, top], 1), torch.cat([picked, top_logits], 1)


def read_narrow(
    operations: ScoreOperations, tile: Tile, ids: Tensor, wanted: Tensor, options: Options
) -> Reading:
    """`ids` ascend along each row, and say whose logit each of the tile's is."""
    columns = columns_of(wanted, ids)
    picked = _logits_at(tile, columns)
    summary, top, top_logits = _read(operations, tile, columns, picked, options)
    summary[:, Summary.FIRST] = ids.gather(1, summary[:, Summary.FIRST, None].long())[:, 0]
    if not options.top:
        return summary, wanted, picked
    top = ids.gather(1, top.clamp(max=ids.shape[1] - 1))
    return summary, torch.cat([wanted, top], 1), torch.cat([picked, top_logits], 1)


def columns_of(wanted: Tensor, ids: Tensor) -> Tensor:
    """Where each wanted id stands in its row of `ids`, or -1."""
    columns = torch.searchsorted(ids, wanted.int()).clamp_(max=ids.shape[1] - 1)
    return columns.masked_fill_(ids.gather(1, columns) != wanted, -1)


def _read(
    operations: ScoreOperations, tile: Tile, columns: Tensor, picked: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = tile.logits.shape
    pivots = torch.stack([picked[:, 0], columns[:, 0]], 1) if options.rank else None
    maxima = picked.new_empty(rows, -(-width // GROUP)) if options.top else None
    summary = operations.summarize(tile, pivots, maxima)
    if maxima is None:
        return summary, columns, picked
    size = max(1, _MOST_CANDIDATES // min(options.top * GROUP, width))
    tops = [_top(tile, slice(at, at + size), maxima, options.top) for at in range(0, rows, size)]
    top, logits = map(torch.cat, zip(*tops, strict=True))
    return summary, top, logits


def _top(tile: Tile, rows: slice, maxima: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` tokens all lie in the first `count` groups, by their maxima."""
    groups = maxima[rows].argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
    columns = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=groups.device)).flatten(1)
    columns = F.pad(columns, (0, max(0, count - columns.shape[1])), value=tile.logits.shape[1])
    return _best(columns, _logits_at(tile, columns, rows), count)


def _best(columns: Tensor, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # Adding 0 turns -0.0 into 0.0, which a radix sort would tell apart.
    logits, order = (logits + 0).sort(dim=1, descending=True, stable=True)
    return columns.gather(1, order[:, :count]), logits[:, :count].contiguous()


def _logits_at(tile: Tile, columns: Tensor, rows: slice = slice(None)) -> Tensor:
    """Widened, with -inf for a column that is outside the tile or is not kept."""
    inside = columns.clamp(0, tile.logits.shape[1] - 1)
    kept = inside == columns
    if tile.kept is not None:
        kept &= tile.kept[rows].gather(1, inside >> 3) >> (inside & 7) & 1 != 0
    logits = tile.logits[rows].gather(1, inside)
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).where(kept, -math.inf)


def _merged(summaries: Tensor, tile: Tile) -> Tensor:
    """One summary from the ranks' [ranks, rows, fields]."""
    peaks, masses, moments, firsts, ahead = summaries.unbind(2)
    peak = peaks.amax(0)
    shifts = levels_of(peaks, peak, tile.temperatures, tile.scale, tile.cap).clamp_(LEAST_LEVEL)
    decay = shifts.exp()
    mass, moment = (decay * masses).sum(0), (decay * (moments + shifts * masses)).sum(0)
    first = firsts.where(peaks == peak, math.inf).amin(0)
    return torch.stack([peak, mass, moment, first, ahead.sum(0)], 1)
