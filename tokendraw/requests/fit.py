"""Refuses settings that a config has no room or no feature for."""

from itertools import chain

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
    for feature, name in params.features().items():
        require_feature(config, feature, name)
    lists = {name: getattr(params, name) or () for name in _ID_LISTS}
    lists["banned_sequences"] = chain.from_iterable(params.banned_sequences)
    for name, ids in lists.items():
        if (highest := max(ids, default=0)) >= config.vocab_size:
            raise ValueError(f"{name} holds {highest}; give ids from 0 to {config.vocab_size - 1}")
    sizes = {
        "logprobs": params.logprobs or 0,
        "logprob_token_ids": len(params.logprob_token_ids),
        "banned_sequences": sum(len(sequence) > 1 for sequence in params.banned_sequences),
    }
    for name, size in sizes.items():
        if size > (limit := getattr(config, f"max_{name}")):
            raise ValueError(f"the request asks for {size} {name}, more than max_{name}={limit}")
