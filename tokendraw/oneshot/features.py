"""`tokendraw.sample` with optional features: each row becomes a request in a table."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..interface.config import SamplerConfig
from ..interface.limits import MAX_BANNED_SEQUENCES, MAX_HISTORY
from ..interface.params import DEFAULTS, SamplingParams
from ..interface.result import SampleResult
from ..requests.history import TokenIds, prompt_tokens, real_tokens
from ..requests.records import reads_history
from .kits import config_of, take
from .row_params import by_row, row_params
from .row_tensors import column

_CONFIG_OPTIONS = ("order", "logprobs_mode", "mask_width", "watermark")
_BATCH_FEATURES = {"grammar_mask": "grammar", "forced_tokens": "forcing"}
_OTHER_OPTIONS = ("prompt_ids", "output_ids", "watermark_skip", "entropy")
OPTIONS = frozenset({*DEFAULTS, *_CONFIG_OPTIONS, *_BATCH_FEATURES, *_OTHER_OPTIONS})
_NO_IDS = np.zeros(0, np.int32)


def sample_with_features(
    logits: Tensor,
    vocab_size: int,
    settings: dict[str, Any],
    options: dict[str, Any],
    backend: str | None,
) -> SampleResult:
    """`settings` are the core ones and the step. `options` are all the rest."""
    rows, device, options = logits.shape[0], logits.device, dict(options)
    has_history = "prompt_ids" in options or "output_ids" in options
    prompts, outputs = (
        [read(name, ids, vocab_size) for ids in by_row(name, options.pop(name), rows)]
        if name in options
        else [_NO_IDS] * rows
        for name, read in (("prompt_ids", _prompt), ("output_ids", real_tokens))
    )
    lengths = [len(prompt) + len(output) for prompt, output in zip(prompts, outputs, strict=True)]
    chosen = {name: options.pop(name) for name in _CONFIG_OPTIONS if name in options}
    if isinstance(chosen.get("watermark"), bool):  # a request's setting, and not the config's
        options["watermark"] = chosen.pop("watermark")
    tensors = {
        name: options.pop(name) for name in (*_BATCH_FEATURES, "watermark_skip") if name in options
    }
    if "forced_tokens" in tensors:
        tensors["forced_tokens"] = column("forced_tokens", tensors["forced_tokens"], rows, device)
    features = {feature for name, feature in _BATCH_FEATURES.items() if name in tensors}
    features |= {"masks"} if "mask_width" in chosen else set()
    if options.pop("entropy", False):
        features.add("entropy")
        options.setdefault("logprobs", 0)
    requests, needs = _requests(options, rows)
    config = (SamplerConfig if chosen else config_of)(  # those may not be hashable
        vocab_size=vocab_size,
        max_requests=max(rows, 1),
        dtypes=(logits.dtype,),
        features=needs.features | features,
        # A power of two, so that a growing history seldom needs a new table.
        max_history=min(1 << max(lengths, default=0).bit_length(), MAX_HISTORY),
        **needs.sizes,
        **chosen,
    )
    step = settings["step"]
    kit = take(device, rows, config, backend)
    batch = kit.batch_of(
        list(zip(requests, prompts, outputs, strict=True)),
        settings | {"step": lengths} if step is None else settings,
        tensors,
    )
    if step is not None and (
        has_history or any(p.min_tokens or reads_history(p, config.watermark) for p in requests)
    ):
        _check_steps([step] * rows if type(step) is int else batch.steps.tolist(), lengths)
    result = kit.sampler.sample(logits, batch)
    kit.release()
    return result


def _check_steps(steps: list[int], lengths: list[int]) -> None:
    if steps != lengths:
        raise ValueError(
            "step differs from the number of tokens in prompt_ids and output_ids, which these "
            "settings look at; pass the ids and leave step out"
        )


def _prompt(name: str, ids: TokenIds, vocab_size: int) -> np.ndarray:
    """With each placeholder past the vocabulary again, as `add` takes them."""
    return np.minimum(prompt_tokens(name, ids, vocab_size).view(np.uint32), vocab_size)


class _Needs(NamedTuple):
    """What some requests need of a config."""

    features: frozenset[str]
    sizes: dict[str, Any]


def _requests(options: dict[str, Any], rows: int) -> tuple[list[SamplingParams], _Needs]:
    if rows and {int, float}.issuperset(map(type, options.values())):
        params, needs = _request_of_numbers(**options)
        return [params] * rows, needs
    requests = row_params(options | {"seed": 0}, rows)  # the real seeds are in the batch
    return requests, _needs(requests)


@lru_cache(typed=True)
def _request_of_numbers(**options: Any) -> tuple[SamplingParams, _Needs]:
    params = SamplingParams(**options, seed=0)
    return params, _needs([params])


def _needs(requests: list[SamplingParams]) -> _Needs:
    sequences = max([1, *(len(params.banned_sequences) for params in requests)])
    sizes = {
        "max_logprobs": max([0, *(params.logprobs or 0 for params in requests)]),
        "max_logprob_token_ids": max([0, *(len(params.logprob_token_ids) for params in requests)]),
        "max_banned_sequences": min(sequences, MAX_BANNED_SEQUENCES),
    }
    return _Needs(frozenset().union(*(params.features() for params in requests)), sizes)
