"""Divides a `GenerationConfig` between tokendraw and transformers, so that nothing acts twice."""

import copy
from typing import Any

from ... import SamplingParams

_FILTERS = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_OFF_FROM_ONE = {"top_p": 1.0, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}


def split_settings(config: Any) -> tuple[SamplingParams, Any]:
    """The settings that tokendraw applies, and a copy of `config` with the others."""
    remainder = copy.copy(config)
    remainder.renormalize_logits = False  # it shows only in the scores, which the draw reports
    if not config.do_sample:
        return SamplingParams(temperature=0), remainder
    # The draw comes last, so whatever precedes a step that only transformers has stays there too.
    if config.watermarking_config is not None:
        names: tuple[str, ...] = ()
    elif getattr(config, "top_h", None) is not None:
        names = _FILTERS
    else:
        names = ("temperature", *_FILTERS)
    settings = {name: getattr(config, name) for name in names}
    for name, value in settings.items():
        setattr(remainder, name, None)
        if name in _OFF_FROM_ONE and value is not None and value >= 1:
            settings[name] = _OFF_FROM_ONE[name]
    return SamplingParams(**settings), remainder
