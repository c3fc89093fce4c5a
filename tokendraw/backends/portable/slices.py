"""The definition of `SliceOperations`, and what a backend without its own gets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.errors import BackendError
from ...interface.features import EDIT_FEATURES
from ...interface.keys import (
    ALL_TIES,
    HAS_NAN,
    IS_INVALID,
    NOTHING,
    ids_of,
    is_inside,
    last_within,
    levels_of,
    logits_of,
    to_keys,
    weigh_keys,
)
from ...interface.limits import TOP_P_MARGIN
from ...interface.noise import Purpose, coin
from ...interface.options import row_options
from ...interface.orders import Stage, temperature_first
from ...interface.result import SampleResult, Status
from ...interface.slices import DIGIT_BITS, DIGITS, Search, Support
from .chunk import split_rows
from .pipeline import Pipeline
from .sampler import PortableSampler
from .scores import first_highest
from .slice_logprobs import describe, report

_CHUNK_LOGITS = 2**21
_PEAK_WEIGHT = 2.0**42  # a row of 2**20 such weights fits in int64


class TorchSlice:
    """Edits and noise go by id, so for those a few rows at a time are padded to full width."""

    def __init__(self, device: torch.device, config: SamplerConfig, start: int, stop: int) -> None:
        if (torch.ones(1, dtype=torch.int64, device=device) << 40 >> 40).item() != 1:
            raise BackendError(f"{device} cuts int64 to 32 bits; gather the logits and sample them")
        self._config, self._start, self._stop = config, start, stop
        self._sampler = PortableSampler(device, config)
        self._heated = temperature_first(config.order)
        self._ids = torch.arange(start, stop, device=device)

    def warmup(self) -> tuple[str, ...]:
        return ()

    def scan(self, logits: Tensor, batch: Batch) -> None:
        self._batch, (settings, options) = batch, row_options(batch, self._config)
        self._settings, self._options = settings, options
        self._temperature = settings.temperature.where(self._heated & (settings.temperature > 0), 1)
        values = logits[:, : len(self._ids)].float()
        if EDIT_FEATURES.intersection(self._config.features):
            edited = [stages._edit(self._widened(values[rows])) for rows, stages in self._chunks()]
            values = torch.cat([part[:, self._start : self._stop] for part in edited])
        live = ~(settings.padding | settings.invalid)
        self._has_nan = values.isnan().any(1, keepdim=True) & live
        possible = (values > -math.inf) & live & ~self._has_nan
        # The spare column lets an empty slice be reduced.
        self._keys = _padded(to_keys(values, self._ids).where(possible, NOTHING), 1)

    def likeliest(self, count: int) -> Tensor:
        settings, listed = self._settings, self._first_keys(self._keys, count)
        listed[:, :1].masked_fill_(settings.invalid, IS_INVALID)
        seed = settings.seed_high.long() << 32 | settings.seed_low.long() & 2**32 - 1
        return torch.cat([seed, listed], 1)

    def join(self, lists: Tensor, status: Tensor) -> Support:
        settings, seed = self._settings, lists[0, :, :1]
        by_slot = seed.new_zeros(len(self._batch.seed)).index_copy_(
            0, self._options.slots, seed[:, 0]
        )
        self._batch = replace(self._batch, seed=by_slot)
        toss = coin(seed, seed >> 32, settings.step, settings.sample_index, Purpose.XTC_COIN)
        listed = lists[:, :, 1:].transpose(0, 1).flatten(1).topk(lists.shape[2] - 1).values
        first = listed[:, :1]
        status.fill_(Status.OK)
        failures = (NOTHING, Status.EMPTY), (HAS_NAN, Status.NAN), (IS_INVALID, Status.INVALID)
        for key, failure in failures:
            status.masked_fill_(((first == key) & ~settings.padding)[:, 0], failure)
        first = first.masked_fill(first >= HAS_NAN, NOTHING)
        last = self._last_possible(first)
        greedy = self._heated & (settings.temperature == 0)
        window = torch.cat([first, torch.where(greedy, first.maximum(last), last)], 1)
        return Support(window, listed, status, toss)

    def narrow(self, support: Support, stages: Sequence[Stage]) -> None:
        (window, listed, status, _), settings = support, self._settings
        first, last, count = window[:, :1], window[:, 1:], listed.shape[1]
        for stage in stages:
            if stage == Stage.MIN_P:
                cut = last_within(first, self._temperature * -settings.min_p.log())
            elif stage == Stage.TOP_K:
                cut = listed.gather(1, settings.top_k.clamp(max=count).long() - 1)
                cut = cut.where(settings.top_k <= count, last)
                truncated = (settings.top_k < self._config.vocab_size) | (settings.top_p < 1)
                unfit = truncated & (settings.top_k > count) & (settings.temperature > 0)
                status.masked_fill_(unfit[:, 0], Status.INVALID)
                first.masked_fill_(unfit, NOTHING)
            else:
                inside = is_inside(listed, window)
                weights = self._weights(listed, window).where(inside, 0)
                through = weights.cumsum(1)
                kept = inside & (through - weights < _limit(through[:, -1:], settings.top_p))
                cut = listed.where(kept, first).amin(1, keepdim=True)
                cut = cut.where(settings.top_p < 1, last)
            last.clamp_(min=cut)

    def tally(self, search: Search, done: int) -> None:
        keys, low, span = self._keys, search.progress[:, :1], 1 << 32 - DIGIT_BITS * done
        self._advance(search, done, span)
        inside, ranks = is_inside(keys, search.window), keys >> 32
        if search.typical is not None:
            levels = levels_of(keys, search.window[:, :1], self._temperature)
            ranks = to_keys(-(levels - search.typical[:, :1]).abs(), 0) >> 32
        matching = inside & (ranks >= low) & (ranks < low + span)
        if done < search.rounds:
            counted = search.stage == Stage.TOP_K
            amounts = matching if counted else self._weights(keys, search.window).where(matching, 0)
            digits = ((ranks - low) // (span // DIGITS)).where(matching, 0)
            search.bins.zero_().scatter_add_(1, digits, amounts.to(search.bins.dtype))
        elif search.typical is None:
            search.edges[:, 0] = matching.sum(1)
        else:
            kept = inside & (ranks >= low)
            search.edges[:, 0] = keys.where(kept, NOTHING).amax(1)
            search.edges[:, 1] = keys.where(kept, IS_INVALID).amin(1)

    def cut_ties(self, search: Search, earlier: Tensor) -> None:
        low, left = search.progress.split(1, 1)
        # The digits that were not searched are all 0s in a positive logit's rank, or else all 1s.
        tie = torch.where(low < 0, low + (1 << 32 - DIGIT_BITS * search.rounds) - 1, low) << 32
        each = 1 if search.stage == Stage.TOP_K else self._weights(tie, search.window).clamp(min=1)
        staying = -(-left // each) - earlier[:, :, :1].sum(0)
        before = ((self._keys >> 32 << 32 == tie).cumsum(1) < staying).sum(1, keepdim=True)
        cut = to_keys(logits_of(tie), 0) - (self._start + before).clamp(max=ALL_TIES)
        cut = torch.where(staying > 0, cut, to_keys(logits_of(tie), 0) + 1)
        search.window[:, 1:].clamp_(min=cut.where(left > 0, NOTHING))

    def weigh(self, window: Tensor, temperature: Tensor, thorough: bool) -> Tensor:
        return weigh_keys(self._keys, window, temperature)

    def keys_of(self, ids: Tensor) -> Tensor:
        own = (ids >= self._start) & (ids < self._stop)
        return self._keys.gather(1, (ids.long() - self._start).where(own, len(self._ids)))

    def race(self, window: Tensor) -> Tensor:
        """Every rank enters the row's first token, so that all scores are relative to one peak."""
        first, winners = window[:, :1], []
        kept = logits_of(self._keys).where(is_inside(self._keys, window), -math.inf)[:, :-1]
        for rows, stages in self._chunks():
            wide = self._widened(kept[rows]).scatter_(
                1, ids_of(first[rows]), logits_of(first[rows])
            )
            wide = wide.nan_to_num(posinf=0, neginf=-math.inf)
            scores = stages._scores(wide, None).float().nan_to_num(-math.inf, neginf=-math.inf)
            winners.append(to_keys(scores.amax(1), first_highest(scores)))
        return torch.cat(winners).where(first[:, 0] > NOTHING, NOTHING)

    def describe(self, result: SampleResult, window: Tensor | None) -> Tensor:
        keys, (wanted, named) = self._keys, (self._options.logprobs, self._options.named)
        assert wanted is not None and named is not None
        reported = (wanted >= 0) & (result.status[:, None] == Status.OK)
        keys = keys.where(
            reported if window is None else reported & is_inside(keys, window), NOTHING
        )
        top = self._first_keys(keys, max(self._config.max_logprobs, 1))
        ids = torch.cat([result.tokens[:, None], named], 1)
        held = (ids >= self._start) & (ids < self._stop)
        asked = keys.gather(1, (ids - self._start).where(held, len(self._ids)))
        return describe(keys, top, asked, self._reported_temperature())

    def report(self, descriptions: Tensor, result: SampleResult) -> None:
        wanted, out = self._options.logprobs, result.logprobs
        assert wanted is not None and out is not None
        report(self._keys, descriptions, self._reported_temperature(), wanted, out)

    def _reported_temperature(self) -> Tensor:
        temperature = self._settings.temperature
        return torch.ones_like(temperature) if self._config.logprobs_mode == "raw" else temperature

    def _first_keys(self, keys: Tensor, count: int) -> Tensor:
        keys = keys.where(keys >= self._last_possible(keys.amax(1, keepdim=True)), NOTHING)
        listed = _padded(keys, count).topk(count).values
        listed[:, :1].masked_fill_(self._has_nan, HAS_NAN)
        return listed

    def _advance(self, search: Search, done: int, span: int) -> None:
        """An amount to go of 0 says that the filter keeps all."""
        (low, left), settings = search.progress.split(1, 1), self._settings
        if done == 0:
            low.fill_(-(2**31))
            return
        bins = search.bins.long().flip(1)
        through = bins.cumsum(1)
        if done == 1:
            total = through[:, -1:]
            if search.stage == Stage.TOP_K:
                limit, used = settings.top_k.long(), settings.top_k < self._config.vocab_size
            else:
                share = settings.top_p if search.typical is None else search.typical[:, 1:]
                limit, used = _limit(total, share), share < 1
            left.copy_(limit.where(used & (limit <= total), 0))
        passed = (through[:, :-1] < left).sum(1, keepdim=True)
        left -= (through - bins).gather(1, passed)
        low += (DIGITS - 1 - passed) * span

    def _weights(self, keys: Tensor, window: Tensor) -> Tensor:
        levels = levels_of(keys, window[:, :1], self._temperature)
        return (levels.clamp(max=0).exp() * _PEAK_WEIGHT).nan_to_num().long()

    def _last_possible(self, first: Tensor) -> Tensor:
        return last_within(first, torch.full_like(self._temperature, math.inf))

    def _widened(self, values: Tensor) -> Tensor:
        return pad(values, (self._start, self._config.vocab_size - self._stop), value=-math.inf)

    def _chunks(self) -> Iterator[tuple[slice, Pipeline]]:
        """As in `PortableSampler`, this reads a few integers back, to skip what no row asks for."""
        for chunk in split_rows(self._batch, self._config, _CHUNK_LOGITS):
            yield chunk.rows, Pipeline(self._sampler, chunk)


def _padded(keys: Tensor, columns: int) -> Tensor:
    """Not by `pad`, which would round the key to a float."""
    return torch.cat([keys, keys.new_full((len(keys), columns), NOTHING)], 1)


def _limit(total: Tensor, share: Tensor) -> Tensor:
    """A token stays while the mass ahead of it is under this."""
    return (total * (share * TOP_P_MARGIN)).ceil().long().clamp(min=1)
