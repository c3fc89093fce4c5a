"""Refuses settings that a config has no room or no feature for."""

from ..interface.config import SamplerConfig, require_feature
from ..interface.params import SamplingParams

_ID_LISTS = (
    "logit_bias",
    "allowed_token_ids",
    "banned_token_ids",
    "stop_token_ids",
    "thinking_start_ids",
    "thinking_end_ids",
    "dry_breaker_ids",
    "logprob_token_ids",
)


def check_fit(params: SamplingParams, config: SamplerConfig) -> None:
    if not isinstance(params, SamplingParams):
        raise ValueError(f"params must be a SamplingParams, not {type(params).__name__}")
    features = params.features()
    for feature, name in features.items():
        require_feature(config, feature, name)
    values = vars(params)
    for name in _ID_LISTS:
        if ids := values[name]:
            _check_ids(name, max(ids), config)
    if sequences := params.banned_sequences:
        _check_ids("banned_sequences", max(map(max, sequences)), config)
        _check_size("banned_sequences", sum(len(ids) > 1 for ids in sequences), config)
    if "logprobs" in features:
        _check_size("logprobs", params.logprobs or 0, config)
        _check_size("logprob_token_ids", len(params.logprob_token_ids), config)


def _check_ids(name: str, highest: int, config: SamplerConfig) -> None:
    if highest >= config.vocab_size:
        raise ValueError(f"{name} holds {highest}; give ids from 0 to {config.vocab_size - 1}")


def _check_size(name: str, size: int, config: SamplerConfig) -> None:
    if size > (limit := getattr(config, f"max_{name}")):
        raise ValueError(f"the request asks for {size} {name}, more than max_{name}={limit}")
