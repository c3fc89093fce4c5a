"""Which work a batch asks for. It decides how much is computed, and never a token."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.config import SamplerConfig
from ...interface.features import HISTORY_FEATURES
from ...interface.limits import MAX_MATCH
from ...interface.options import RowOptions
from ...interface.orders import CORE_FILTERS, EXTRA_FILTERS, greedy_ignores_filters
from ...interface.params import COLUMNS, DEFAULTS
from ...interface.rows import RowSettings
from ...interface.state import Integer, Real, Uses
from .history import uses
from .scores import is_greedy

# The steps of a feature. Any other has one at most, which bears its name.
_STEPS = {"constraints": ("bans", "ngrams", "thinking"), "filters": EXTRA_FILTERS}


class Needs(NamedTuple):
    """The steps that at least one row asks for, and upper bounds on their sizes."""

    steps: frozenset[str]
    candidates: int = 0  # the top_k of the rows that use top-k or top-p
    history: int = 0  # the length of a history that is looked at
    repeat: int = 0  # the length of a repeat that matters
    sequences: int = 0  # the number of banned sequences


def greatest_needs(config: SamplerConfig) -> Needs:
    """All that the config allows, for a call that reads no row's settings."""
    features = set(config.features)
    steps = {step for feature in features for step in _STEPS.get(feature, (feature,))}
    context_width = config.watermark.context_width if config.watermark else 0
    return Needs(
        steps=frozenset({"noise", "truncate", *CORE_FILTERS, *steps}),
        candidates=config.vocab_size,
        history=config.max_history if features & HISTORY_FEATURES else 0,
        repeat=MAX_MATCH if features & {"dry", "constraints"} else context_width,
        sequences=config.max_banned_sequences if "constraints" in features else 0,
    )


def read_needs(settings: RowSettings, options: RowOptions, config: SamplerConfig) -> Needs:
    """Costs one read of a few integers from the device. The batch must have a row."""
    live = ~(settings.padding | settings.invalid)
    draws = live & ~is_greedy(settings)
    filtered = draws if greedy_ignores_filters(config.order) else live
    asked = {"noise": draws, "truncate": filtered}
    for rows, columns in (
        (filtered, _filters(settings, options, config)),
        (live, _edits(settings, options, config)),
    ):
        asked |= {name: column.int() * rows for name, column in columns.items()}
    if options.logprobs is not None:
        asked["logprobs"] = options.logprobs >= 0
    highest = torch.cat([column.int() for column in asked.values()], 1).amax(0).tolist()
    found = dict(zip(asked, highest, strict=True))
    steps = frozenset(name for name, value in found.items() if value)
    return Needs(steps, *(found.get(name, 0) for name in Needs._fields[1:]))


def _filters(
    settings: RowSettings, options: RowOptions, config: SamplerConfig
) -> dict[str, Tensor]:
    top_k, top_p = settings.top_k < config.vocab_size, settings.top_p < 1
    asked = {"min_p": settings.min_p > 0, "top_k": top_k, "top_p": top_p}
    asked["candidates"] = settings.top_k * (top_k | top_p)
    if (reals := options.reals) is not None and "filters" in config.features:
        for stage in EXTRA_FILTERS:
            name = "xtc_probability" if stage == "xtc" else stage
            asked[stage] = reals[:, Real[COLUMNS[name]], None] != DEFAULTS[name]
    return asked


def _edits(settings: RowSettings, options: RowOptions, config: SamplerConfig) -> dict[str, Tensor]:
    if (integers := options.integers) is None:
        return {}
    ngram_size = integers[:, Integer.NGRAM_SIZE, None]
    dry, marked = uses(integers, Uses.DRY), uses(integers, Uses.WATERMARK)
    context_width = config.watermark.context_width if config.watermark else 0
    repeat = torch.maximum(ngram_size, marked.int() * context_width).masked_fill(dry, MAX_MATCH)
    return {
        "bias": uses(integers, Uses.BIAS),
        "penalties": uses(integers, Uses.PENALTIES),
        "dry": dry,
        "dry_sequences": uses(integers, Uses.BREAKER_SEQUENCES),
        "xtc_spared": uses(integers, Uses.SPARED),
        "bans": uses(integers, Uses.BANNED) | (integers[:, Integer.MIN_TOKENS, None] > 0),
        "sequences": integers[:, Integer.SEQUENCES, None],
        "ngrams": ngram_size > 0,
        "thinking": uses(integers, Uses.THINKING),
        "watermark": marked,
        "history": settings.step.clamp(min=1) * uses(integers, Uses.HISTORY),
        "repeat": repeat,
    }
