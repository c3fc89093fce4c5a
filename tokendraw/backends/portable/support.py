"""Takes a chunk through the filters, in the config's order."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...interface.noise import Purpose
from ...interface.orders import (
    CORE_FILTERS,
    Order,
    check_handled,
    greedy_ignores_filters,
    names_of,
    temperature_first,
)
from ...interface.rows import RowSettings
from .chunk import Chunk
from .extra_filters import PLAIN_FILTERS, keep_typical_p, keep_xtc, spare
from .scores import at_unit_temperature, is_greedy, keep_first

if TYPE_CHECKING:
    from .sampler import PortableSampler

_HANDLED = ("temperature", *CORE_FILTERS, "typical_p", "xtc", *PLAIN_FILTERS)
# Without these, nothing but the draw looks at what a greedy row keeps after its first token.
_SEE_THE_SUPPORT = ("filters", "orders", "masks", "logprobs", "rejection")


@cache
def _runs(order: Order) -> tuple[tuple[str, ...], ...]:
    """The stages of an order, with those together that one call of `truncate` can take."""
    check_handled("portable", order, _HANDLED)
    runs: list[tuple[str, ...]] = []
    for stage in names_of(order):
        last = runs[-1][-1] if runs else None
        if last in CORE_FILTERS and stage in CORE_FILTERS[CORE_FILTERS.index(last) :]:
            runs[-1] += (stage,)
        else:
            runs.append((stage,))
    return tuple(runs)


def keep_support(sampler: PortableSampler, logits: Tensor, chunk: Chunk) -> Tensor:
    """Screened `logits`, with -inf at the tokens that cannot be drawn."""
    config, run = sampler.config, sampler._run_step
    settings, reals = chunk.settings, chunk.options.reals
    if not temperature_first(config.order):
        settings = run(at_unit_temperature, settings)
    for stages in _runs(config.order):
        stage = stages[0]
        if stage == "temperature":
            # If it leads, and no filter can change a greedy row, the core filters narrow those.
            if settings is not chunk.settings or not greedy_ignores_filters(config.order):
                logits = run(_narrow_cold_rows, logits, chunk.settings)
            settings = chunk.settings
        elif stage in CORE_FILTERS:
            part = chunk
            if stages != CORE_FILTERS or settings is not chunk.settings:
                part = _with_only(stages, sampler, chunk, settings)
            if "truncate" in chunk.needs.steps:
                logits = sampler.truncate(logits, part)
            if any(feature in config.features for feature in _SEE_THE_SUPPORT):
                logits = run(_narrow_greedy_rows, logits, part.settings)
        elif stage not in chunk.needs.steps or reals is None:
            continue
        elif stage == "typical_p":
            logits = run(keep_typical_p, logits, settings, reals, sampler._cutoff_search)
        elif stage == "xtc":
            kept = run(keep_xtc, logits, settings, reals, sampler.coin_for(Purpose.XTC_COIN, chunk))
            if "xtc_spared" in chunk.needs.steps:
                kept = run(spare, logits, kept, chunk.state, chunk.options)
            logits = kept
        else:
            logits = run(PLAIN_FILTERS[stage], logits, settings, reals)
    return logits


def _with_only(
    stages: tuple[str, ...], sampler: PortableSampler, chunk: Chunk, settings: RowSettings
) -> Chunk:
    off, needs = tuple(name for name in CORE_FILTERS if name not in stages), chunk.needs
    vocab_size = sampler.config.vocab_size
    candidates = vocab_size if "top_k" in off else needs.candidates
    return replace(
        chunk,
        settings=sampler._run_step(_turn_off, settings, off, vocab_size),
        needs=needs._replace(steps=needs.steps - frozenset(off), candidates=candidates),
    )


def _turn_off(settings: RowSettings, names: tuple[str, ...], vocab_size: int) -> RowSettings:
    off = {"min_p": 0, "top_k": vocab_size, "top_p": 1}
    return settings._replace(**{n: torch.full_like(getattr(settings, n), off[n]) for n in names})


def _narrow_cold_rows(logits: Tensor, settings: RowSettings) -> Tensor:
    return keep_first(logits, settings.temperature == 0)


def _narrow_greedy_rows(logits: Tensor, settings: RowSettings) -> Tensor:
    return keep_first(logits, is_greedy(settings))
