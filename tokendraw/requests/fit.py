"""Refuses settings that a config has no room or no feature for."""

from operator import itemgetter

from ..interface.config import SamplerConfig, require_feature
from ..interface.params import DEFAULTS, SETTINGS, SamplingParams

_WITH_IDS = [(name, s.rule.highest_id) for name, s in SETTINGS.items() if s.rule.highest_id]
_SIZED = [(name, s.size, f"max_{name}") for name, s in SETTINGS.items() if s.size]
_asking = itemgetter(*(name for name, s in SETTINGS.items() if s.feature), "watermark")
_holding = itemgetter(*dict.fromkeys(name for name, *_ in (*_WITH_IDS, *_SIZED)))
_ASKS_NOTHING = _asking(DEFAULTS)


def check_fit(params: SamplingParams, config: SamplerConfig) -> None:
    if not isinstance(params, SamplingParams):
        raise ValueError(f"params must be a SamplingParams, not {type(params).__name__}")
    values = vars(params)
    if _asking(values) != _ASKS_NOTHING:  # most requests are plain, and each `add` comes here
        for feature, name in params.features().items():
            require_feature(config, feature, name)
    if not any(_holding(values)):
        return
    for name, highest_id in _WITH_IDS:
        if values[name] and (highest := highest_id(values[name])) >= config.vocab_size:
            raise ValueError(f"{name} holds {highest}; give ids from 0 to {config.vocab_size - 1}")
    for name, size_of, limit in _SIZED:
        if values[name] and (size := size_of(values[name])) > (most := getattr(config, limit)):
            raise ValueError(f"the request asks for {size} {name}, more than {limit}={most}")
