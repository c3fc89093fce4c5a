"""The operations of `score` and `score_hidden` in torch ops, a few rows at a time."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...interface.limits import FLOAT32_MAX, GROUP
from ...interface.masks import unpack_masks
from ...interface.scoring import LEAST_LEVEL, Lists, Reading, Summary, Tile, levels_of, padded, runs


class TorchScoring:
    """`ScoreOperations` for any device. It also takes float64, and then works in that."""

    def pack(self, lists: Lists, first_id: int, columns: int, out: Tensor) -> None:
        places = torch.repeat_interleave(lists.starts.diff(), output_size=len(lists.ids))
        ids = lists.ids - first_id
        inside = ids.clamp(0, columns - 1)
        flags = (inside == ids).byte() << (inside & 7).byte()
        places.mul_(out.shape[1]).add_(inside >> 3)
        out.view(-1).index_add_(0, places, flags)  # a row's ids differ, so no bit carries

    def pick(self, tile: Tile, ids: Tensor) -> Tensor:
        tile, listed, _ = _rectangle(tile)
        columns = _columns(tile, listed, ids)
        inside = columns.clamp(0, tile.logits.shape[1] - 1)
        kept = inside == columns
        if tile.kept is not None:
            kept &= tile.kept.gather(1, inside >> 3) >> (inside & 7) & 1 != 0
        return tile.logits.gather(1, inside).to(_wide(tile.logits)).where(kept, -math.inf)

    def summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        tile, listed, _ = _rectangle(tile)
        if pivots is not None:
            pivots = torch.cat([pivots[:, :1], _columns(tile, listed, pivots[:, 1:].long())], 1)
        summary = self._summarize(tile, pivots, maxima)
        first = summary[:, Summary.FIRST, None]
        first.copy_(first + tile.first_id if listed is None else listed.gather(1, first.long()))
        return summary

    def finish(
        self, reading: Reading, temperatures: Tensor, scale: float, cap: float | None, ids: int
    ) -> tuple[Tensor, Tensor]:
        (summary, picks, picked), temperatures = reading, temperatures[:, None]
        peak, mass, moment, first, _ = summary.split(1, 1)
        greedy, padding = temperatures == 0, picks[:, :1] < 0
        valid = (temperatures >= 0) & (temperatures <= FLOAT32_MAX) & (mass == mass)
        certain = greedy | (mass == 0)
        log_mass = mass.log().masked_fill_(certain, 0).where(valid, math.nan)
        levels = levels_of(picked, peak, temperatures, scale, cap)
        logprobs = levels.masked_fill_(greedy & (picks != first), -math.inf).sub_(log_mass)
        logprobs.masked_fill_(picks >= ids, math.nan).masked_fill_((picks < 0) | padding, 0)
        entropy = log_mass - (moment / mass).masked_fill_(certain, 0)
        return logprobs, entropy[:, 0].masked_fill(padding[:, 0], 0)

    def differentiate(
        self,
        tile: Tile,
        reading: Reading,
        to_logprobs: Tensor,
        to_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        """A level's gradient is `u - weight * (a + b * level)`, where u sums its picks' gradients.

        For a logprob is `level - log(mass)`, whose slope in a level is 1 or 0, less p. And the
        entropy's slope is `-p * (level - moment / mass)`.
        """
        (summary, picks, picked), temperatures = reading, tile.temperatures[:, None]
        peak, mass, moment = summary[:, : Summary.FIRST].split(1, 1)
        live = (picks[:, :1] >= 0) & (temperatures > 0) & (temperatures <= FLOAT32_MAX)
        live &= mass != 0
        possible = levels_of(picked, peak, temperatures, tile.scale, tile.cap) != -math.inf
        shares = to_logprobs.where(live & (possible | mass.isnan()), 0)
        b = torch.zeros_like(mass) if to_entropy is None else to_entropy[:, None]
        a = shares.sum(1, keepdim=True) - (b * moment / mass).where(b != 0, 0)
        terms = torch.cat([peak, a / mass, b / mass], 1).where(live & ((a != 0) | (b != 0)), 0)
        usable = tile.temperatures.where(live[:, 0], 1)
        tile, listed, places = _rectangle(tile._replace(temperatures=usable))
        slopes = out if places is None else out.new_empty(tile.logits.shape)
        self._write_slopes(tile, terms, _columns(tile, listed, picks), shares, slopes)
        if places is not None:
            torch.index_select(slopes.view(-1), 0, places, out=out)

    def kept_logits(
        self, hidden: Tensor, head: Tensor, bias: Tensor | None, lists: Lists, out: Tensor
    ) -> None:
        logits = self._dot_products(hidden, head, lists)
        if bias is not None:
            inside = lists.ids.clamp(0, len(head) - 1)
            logits += bias.index_select(0, inside).where(inside == lists.ids, 0)
        out.copy_(logits)

    def transpose(self, lists: Lists, factors: Tensor, ids: int) -> tuple[Lists, Tensor]:
        ascending, order = lists.ids.sort(stable=True)
        owners = torch.searchsorted(lists.starts[1:], order, right=True, out_int32=True)
        every = torch.arange(ids + 1, dtype=ascending.dtype, device=ascending.device)
        return Lists(owners, torch.searchsorted(ascending, every)), factors.index_select(0, order)

    def weighted_sums(
        self,
        table: Tensor,
        dtype: torch.dtype,
        lists: Lists,
        factors: Tensor,
        out: Tensor,
        add: bool,
    ) -> None:
        ids, starts = lists
        bounds, size = starts.cpu().numpy(), max(1, _chunk_size(table) // table.shape[1])
        for rows in runs(bounds, size, size):
            run = slice(bounds[rows.start], bounds[rows.stop])
            inside = ids[run].clamp(0, len(table) - 1)
            unused = (inside != ids[run]) | (factors[run] == 0)
            parts = (table[inside].to(dtype) * factors[run, None]).masked_fill_(unused[:, None], 0)
            every = torch.arange(len(parts), device=parts.device)
            sums = F.embedding_bag(every, parts, starts[rows] - run.start, mode="sum")
            out[rows] = sums.add_(out[rows]) if add else sums

    def _dot_products(self, hidden: Tensor, head: Tensor, lists: Lists) -> Tensor:
        """`kept_logits` with no bias, and not yet rounded."""
        ids, starts = lists
        logits = hidden.new_empty(len(ids), dtype=_wide(hidden))
        owners = torch.repeat_interleave(starts.diff(), output_size=len(ids))
        size = max(1, _chunk_size(hidden) // hidden.shape[1])
        for out, rows, some in zip(*(x.split(size) for x in (logits, owners, ids)), strict=True):
            inside = some.clamp(0, len(head) - 1)
            products = head[inside].to(hidden.dtype).to(out.dtype).mul_(hidden[rows])
            out.copy_(products.sum(1).masked_fill_(inside != some, 0))
        return logits

    def _summarize(self, tile: Tile, pivots: Tensor | None, maxima: Tensor | None) -> Tensor:
        """For a rectangle, and with columns for ids."""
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
                groups = F.pad(values, (0, -values.shape[1] % GROUP), value=-math.inf)
                maxima[rows] = groups.unflatten(1, (-1, GROUP)).amax(2)
        return summary

    def _write_slopes(
        self, tile: Tile, terms: Tensor, columns: Tensor, shares: Tensor, out: Tensor
    ) -> None:
        """For a rectangle. `terms` has each row's peak, a and b, and `shares` make up u."""
        inside = columns.clamp(0, out.shape[1] - 1)
        shares = shares.masked_fill(inside != columns, 0)
        for rows, values in _chunks(tile):
            peaks, a, b = terms[rows].split(1, 1)
            levels = _levels(tile, rows, values, peaks)
            slopes = levels.exp().mul_(levels.mul_(-b).sub_(a))
            # One pick at a time, as a device may add repeated columns in any order.
            for column, share in zip(inside[rows].T, shares[rows].T, strict=True):
                slopes.scatter_add_(1, column[:, None], share[:, None])
            flat = slopes == 0
            if tile.cap is not None:
                slopes.mul_(1 - (values * (tile.scale / tile.cap)).tanh_().square_())
            slopes.mul_(tile.scale / tile.temperatures[rows, None].to(slopes.dtype))
            out[rows] = slopes.masked_fill_(flat, 0)


def _rectangle(tile: Tile) -> tuple[Tile, Tensor | None, Tensor | None]:
    """A tile with no lists, and the rest of `padded` if it had some."""
    if tile.lists is None:
        return tile, None, None
    logits, ids, places = padded(tile)
    return tile._replace(logits=logits, lists=None), ids, places


def _columns(tile: Tile, listed: Tensor | None, ids: Tensor) -> Tensor:
    """Where the ids stand in their rows. One that a row lacks lies outside it."""
    if listed is None:
        return ids - tile.first_id
    columns = torch.searchsorted(listed, ids.int()).clamp_(max=listed.shape[1] - 1)
    return columns.masked_fill_(listed.gather(1, columns) != ids, -1)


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
