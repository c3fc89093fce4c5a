"""`tokendraw.sample` with optional features: each row becomes a request in a table."""

from collections.abc import Callable
from functools import lru_cache
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import ROW_OPTIONS, Batch
from ..interface.config import SamplerConfig
from ..interface.limits import MAX_BANNED_SEQUENCES, MAX_HISTORY
from ..interface.params import DEFAULTS, SamplingParams
from ..requests.history import TokenIds, prompt_tokens, real_tokens
from ..requests.records import reads_history
from .kits import Kit, take
from .row_params import by_row, row_params
from .row_tensors import column

_CONFIG_OPTIONS = ("order", "logprobs_mode", "mask_width", "watermark")
_BATCH_FEATURES = {"grammar_mask": "grammar", "forced_tokens": "forcing"}
_WHOLE_CALL = frozenset({*_CONFIG_OPTIONS, *ROW_OPTIONS, "entropy"})
OPTIONS = _WHOLE_CALL | {*DEFAULTS, "prompt_ids", "output_ids"}
_NO_IDS = np.zeros(0, np.int32)


class _Needs(NamedTuple):
    """The fields of a config that follow from its requests."""

    features: frozenset[str]
    max_logprobs: int
    max_logprob_token_ids: int
    max_banned_sequences: int


def prepare_features(
    logits: Tensor,
    vocab_size: int,
    settings: dict[str, Any],
    options: dict[str, Any],
    backend: str | None,
) -> tuple[Kit, Batch]:
    """`settings` are the core ones and the step. `options` are all the rest, and are used up."""
    rows = logits.shape[0]
    has_history = "prompt_ids" in options or "output_ids" in options
    prompts = _ids("prompt_ids", _prompt, options, rows, vocab_size)
    outputs = _ids("output_ids", real_tokens, options, rows, vocab_size)
    lengths = list(map(add, map(len, prompts), map(len, outputs)))
    chosen, tensors, features = _whole_call(options, logits)
    requests, needs = _requests(options, rows)
    # A power of two, so that a growing history seldom needs a new table.
    history = min(1 << max(lengths, default=0).bit_length(), MAX_HISTORY)
    sizes = vocab_size, rows, logits.dtype, history, features, needs
    config = _config_with(sizes, chosen) if chosen else _usual_config(*sizes)
    kit, step = take(logits, rows, config, backend), settings["step"]
    if step is None:
        settings["step"] = lengths[0] if rows == 1 else lengths
    batch = kit.batch_of(requests, prompts, outputs, settings, tensors)
    if step is not None and (
        has_history or any(p.min_tokens or reads_history(p, config.watermark) for p in requests)
    ):
        _check_steps([step] * rows if type(step) is int else batch.steps.tolist(), lengths)
    return kit, batch


def _ids(
    name: str, read: Callable[..., np.ndarray], options: dict[str, Any], rows: int, vocab_size: int
) -> list[np.ndarray]:
    if name not in options:
        return [_NO_IDS] * rows
    return [read(name, ids, vocab_size) for ids in by_row(name, options.pop(name), rows)]


def _whole_call(
    options: dict[str, Any], logits: Tensor
) -> tuple[dict[str, Any], dict[str, Any], frozenset[str]]:
    """Take out the config's options and the batch's tensors, and tell which features they need."""
    if _WHOLE_CALL.isdisjoint(options):
        return {}, {}, frozenset()
    chosen = {name: options.pop(name) for name in _CONFIG_OPTIONS if name in options}
    if isinstance(chosen.get("watermark"), bool):  # a request's setting, and not the config's
        options["watermark"] = chosen.pop("watermark")
    tensors = {name: options.pop(name) for name in ROW_OPTIONS if name in options}
    if (forced := tensors.get("forced_tokens")) is not None:
        tensors["forced_tokens"] = column("forced_tokens", forced, len(logits), logits.device)
    features = {feature for name, feature in _BATCH_FEATURES.items() if name in tensors}
    features |= {"masks"} if "mask_width" in chosen else set()
    if options.pop("entropy", False):
        features.add("entropy")
        options.setdefault("logprobs", 0)
    return chosen, tensors, frozenset(features)


def _config(
    vocab_size: int,
    rows: int,
    dtype: torch.dtype,
    history: int,
    features: frozenset[str],
    needs: _Needs,
    **chosen: Any,
) -> SamplerConfig:
    return SamplerConfig(
        vocab_size=vocab_size,
        max_requests=max(rows, 1),
        dtypes=(dtype,),
        max_history=history,
        **needs._replace(features=needs.features | features)._asdict(),
        **chosen,
    )


_usual_config = lru_cache(_config)
_first_equal = lru_cache(lambda config: config)


def _config_with(sizes: tuple[Any, ...], chosen: dict[str, Any]) -> SamplerConfig:
    """The choices can be hashed only once they are checked, and a user's `prf` perhaps never."""
    config = _config(*sizes, **chosen)
    return config if config.has_own_prf else _first_equal(config)


def _check_steps(steps: list[int], lengths: list[int]) -> None:
    if steps != lengths:
        raise ValueError(
            "step differs from the number of tokens in prompt_ids and output_ids, which these "
            "settings look at; pass the ids and leave step out"
        )


def _prompt(name: str, ids: TokenIds, vocab_size: int) -> np.ndarray:
    """With each placeholder past the vocabulary again, as `add` takes them."""
    return np.minimum(prompt_tokens(name, ids, vocab_size).view(np.uint32), vocab_size)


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
    return _Needs(
        frozenset().union(*(params.features() for params in requests)),
        max([0, *(params.logprobs or 0 for params in requests)]),
        max([0, *(len(params.logprob_token_ids) for params in requests)]),
        min(sequences, MAX_BANNED_SEQUENCES),
    )
