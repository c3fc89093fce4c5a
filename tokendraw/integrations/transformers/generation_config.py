"""Divides a call's settings between tokendraw and transformers, so that nothing acts twice."""

import copy
from typing import Any

from ... import SamplingParams, Watermark
from ...interface.params import DEFAULTS

_FILTERS = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_OFF_FROM_ONE = {"top_p": 1.0, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
_THEIRS = ("temperature", *_FILTERS, "repetition_penalty", "no_repeat_ngram_size")
_OPTIONS = ("order", "logprobs_mode", "mask_width", "entropy")  # as in `tokendraw.sample`
# The names that we add to `generate` and to a `GenerationConfig`.
ADDED = [name for name in (*DEFAULTS, *_OPTIONS) if name not in (*_THEIRS, "logits_processor")]
REPORTS = {"logprobs", "logprob_token_ids", "mask_width", "entropy"}


def added_settings(keywords: dict[str, Any], config: Any) -> dict[str, Any]:
    """Those that are set. As for transformers' own, a keyword overrides the config."""
    found = {name: keywords.get(name, getattr(config, name, None)) for name in ADDED}
    return {name: value for name, value in found.items() if not _is_off(name, value)}


def _is_off(name: str, value: Any) -> bool:
    if value is False:
        return name in ("watermark", "entropy", "logprobs")
    return value is None or (isinstance(value, int | float) and value == DEFAULTS.get(name))


def split_settings(config: Any, added: dict[str, Any]) -> tuple[SamplingParams, Any]:
    """The settings that tokendraw applies, but for the seed, and `config` with the others."""
    remainder = copy.copy(config)
    remainder.renormalize_logits = False  # it shows only in the scores, which the draw reports
    # The draw comes last, so whatever precedes a step that only transformers has stays there too.
    if not config.do_sample or config.watermarking_config is not None:
        names: tuple[str, ...] = ()
    elif getattr(config, "top_h", None) is not None:
        names = _FILTERS
    else:
        names = ("temperature", *_FILTERS)
    if added.get("penalty_window"):  # transformers' penalty has no window
        names += ("repetition_penalty",)
    settings = {name: getattr(config, name) for name in names}
    for name, value in settings.items():
        setattr(remainder, name, None)
        if name in _OFF_FROM_ONE and value is not None and value >= 1:
            settings[name] = _OFF_FROM_ONE[name]
    settings |= {name: added[name] for name in DEFAULTS if name in added and name != "seed"}
    if not config.do_sample:
        settings["temperature"] = 0
    if isinstance(settings.get("watermark"), Watermark):  # the sampler's config takes it
        settings["watermark"] = True
    if "min_tokens" in added and config.eos_token_id is not None:
        ends = config._eos_token_tensor.tolist()
        settings["stop_token_ids"] = [*settings.get("stop_token_ids", ()), *ends]
    if "entropy" in added:
        settings.setdefault("logprobs", 0)
    return SamplingParams(**settings), remainder


def without_sampling(config: Any) -> Any:
    config = copy.copy(config)
    vars(config).update(dict.fromkeys(("temperature", "top_h", *_FILTERS)))
    return config
