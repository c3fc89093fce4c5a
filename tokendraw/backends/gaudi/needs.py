"""The work of a call, where no row's settings can be read: all that the config allows."""

from ...interface.config import SamplerConfig
from ...interface.features import HISTORY_FEATURES
from ...interface.limits import MAX_MATCH
from ...interface.orders import CORE_FILTERS, EXTRA_FILTERS
from ..portable.needs import Needs

_STEPS = {
    "bias": ("bias",),
    "penalties": ("penalties",),
    "dry": ("dry",),
    "dry_sequences": ("dry_sequences",),
    "xtc_spared": ("xtc_spared",),
    "constraints": ("bans", "ngrams", "thinking"),
    "filters": EXTRA_FILTERS,
    "watermark": ("watermark",),
    "logprobs": ("logprobs",),
}


def greatest_needs(config: SamplerConfig) -> Needs:
    features = set(config.features)
    steps = {step for feature in features for step in _STEPS.get(feature, ())}
    context_width = config.watermark.context_width if config.watermark else 0
    return Needs(
        steps=frozenset({"noise", "truncate", *CORE_FILTERS, *steps}),
        candidates=config.vocab_size,
        history=config.max_history if features & HISTORY_FEATURES else 0,
        repeat=MAX_MATCH if features & {"dry", "constraints"} else context_width,
        sequences=config.max_banned_sequences if "constraints" in features else 0,
    )
