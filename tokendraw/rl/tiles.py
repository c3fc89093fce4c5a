"""Reads one tile of whole rows: its summary, the wanted logits, the rank and the top ids."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface.limits import GROUP
from ..interface.scoring import LEAST_LEVEL, Reading, ScoreOperations, Tile, levels_of, padded
from .job import Options
from .shards import gathered, reduced

_MOST_CANDIDATES = 2**21  # bounds the temporaries of the search for the top ids


def read_tile(operations: ScoreOperations, tile: Tile, wanted: Tensor, options: Options) -> Reading:
    """Lists are whole on every rank. Of other tiles, each rank of a sharded head has a part."""
    group = options.group if tile.lists is None else None
    picked = reduced(operations.pick(tile, wanted), "max", group)
    pivots = torch.stack([picked[:, 0], wanted[:, 0]], 1) if options.rank else None
    maxima = None
    if options.top and tile.lists is None:
        maxima = picked.new_empty(len(picked), -(-tile.logits.shape[1] // GROUP))
    summary = operations.summarize(tile, pivots, maxima)
    if group is not None:
        summary = _merged(gathered(summary, group), tile)
    if not options.top:
        return Reading(summary, wanted, picked)
    ids, logits = _top(operations, tile, maxima, options.top)
    if group is not None:
        ids, logits = (gathered(x, group).transpose(0, 1).flatten(1) for x in (ids, logits))
        ids, logits = _best(ids, logits, options.top)
    return Reading(summary, torch.cat([wanted, ids], 1), torch.cat([picked, logits], 1))


def _top(
    operations: ScoreOperations, tile: Tile, maxima: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    """The first `count` ids of each row, and their logits."""
    if maxima is None:
        logits, ids, _ = padded(tile)
        size = max(1, _MOST_CANDIDATES // max(tile.longest, count))
        parts = [
            _best(*part, count) for part in zip(ids.split(size), logits.split(size), strict=True)
        ]
    else:
        size = max(1, _MOST_CANDIDATES // (count * GROUP))
        runs = (slice(first, first + size) for first in range(0, len(maxima), size))
        parts = [_best(*_candidates(operations, tile, maxima, rows, count), count) for rows in runs]
    ids, logits = map(torch.cat, zip(*parts, strict=True))
    return ids, logits


def _candidates(
    operations: ScoreOperations, tile: Tile, maxima: Tensor, rows: slice, count: int
) -> tuple[Tensor, Tensor]:
    """The first `count` tokens all lie in the first `count` groups, by their maxima."""
    groups = _order(maxima[rows])[:, :count].sort().values
    lanes = torch.arange(tile.first_id, tile.first_id + GROUP, device=groups.device)
    ids = (groups[:, :, None] * GROUP + lanes).flatten(1)
    kept = None if tile.kept is None else tile.kept[rows]
    part = tile._replace(logits=tile.logits[rows], temperatures=tile.temperatures[rows], kept=kept)
    return ids, operations.pick(part, ids)


def _best(ids: Tensor, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of ascending ids. A row that has too few is filled up."""
    if (missing := count - ids.shape[1]) > 0:
        ids, logits = F.pad(ids, (0, missing)), F.pad(logits, (0, missing), value=-math.inf)
    order = _order(logits)[:, :count]
    return ids.gather(1, order), logits.gather(1, order)


def _order(logits: Tensor) -> Tensor:
    # Adding 0 turns -0.0 into 0.0, which a radix sort would tell apart.
    return (logits + 0).argsort(dim=1, descending=True, stable=True)


def _merged(summaries: Tensor, tile: Tile) -> Tensor:
    """One summary from the ranks' [ranks, rows, fields]."""
    peaks, masses, moments, firsts, ahead = summaries.unbind(2)
    peak = peaks.amax(0)
    shifts = levels_of(peaks, peak, tile.temperatures, tile.scale, tile.cap).clamp_(LEAST_LEVEL)
    decay = shifts.exp()
    mass, moment = (decay * masses).sum(0), (decay * (moments + shifts * masses)).sum(0)
    first = firsts.where(peaks == peak, math.inf).amin(0)
    return torch.stack([peak, mass, moment, first, ahead.sum(0)], 1)
