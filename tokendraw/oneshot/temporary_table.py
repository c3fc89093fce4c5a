"""`tokendraw.sample` with optional features: a table and a sampler that last for one call."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.config import SamplerConfig
from ..interface.limits import MAX_BANNED_SEQUENCES, MAX_HISTORY
from ..interface.params import DEFAULTS, SamplingParams
from ..interface.result import SampleResult
from ..registry.selection import create_sampler
from ..requests.history import prompt_tokens, real_tokens
from ..requests.records import reads_history
from ..requests.table import RequestTable
from .row_params import by_row, row_params
from .row_tensors import column

_CONFIG_OPTIONS = ("order", "logprobs_mode", "mask_width", "watermark")
_BATCH_FEATURES = {"grammar_mask": "grammar", "forced_tokens": "forcing"}
_OTHER_OPTIONS = ("prompt_ids", "output_ids", "watermark_skip", "entropy")
OPTIONS = frozenset({*DEFAULTS, *_CONFIG_OPTIONS, *_BATCH_FEATURES, *_OTHER_OPTIONS})


@torch.compiler.disable
def sample_with_features(
    logits: Tensor,
    vocab_size: int,
    columns: dict[str, Tensor],
    options: dict[str, Any],
    backend: str | None,
) -> SampleResult:
    """`columns` are fields of `Batch`, with a slot for each row. `options` are all the rest."""
    rows, device, options = logits.shape[0], logits.device, dict(options)
    has_history = "prompt_ids" in options or "output_ids" in options
    prompts, outputs = (
        [read(name, ids, vocab_size) for ids in by_row(name, options.pop(name, ()), rows)]
        for name, read in (("prompt_ids", prompt_tokens), ("output_ids", real_tokens))
    )
    prompts = [np.where(ids < 0, vocab_size, ids) for ids in prompts]  # as `add` takes placeholders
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
    requests = row_params(options | {"seed": 0}, rows)  # the real seeds are in `columns`
    config = SamplerConfig(
        vocab_size=vocab_size,
        max_requests=max(rows, 1),
        dtypes=(logits.dtype,),
        features=features.union(*(params.features() for params in requests)),
        max_history=min(max([1, *lengths]), MAX_HISTORY),
        **_sizes(requests),
        **chosen,
    )
    sampler = create_sampler(device, config, backend=backend)
    table = RequestTable(config, device, backend=backend)
    slots = [table.add(*request) for request in zip(requests, prompts, outputs, strict=True)]
    batch = table.batch(slots, **tensors)
    looks_back = any(p.min_tokens or reads_history(p, config.watermark) for p in requests)
    if (has_history or looks_back) and "steps" in columns and columns["steps"].tolist() != lengths:
        raise ValueError(
            "step differs from the number of tokens in prompt_ids and output_ids, which these "
            "settings look at; pass the ids and leave step out"
        )
    return sampler.sample(logits, replace(batch, **columns) if rows else batch)  # type: ignore[arg-type]


def _sizes(requests: list[SamplingParams]) -> dict[str, Any]:
    sequences = max([1, *(len(params.banned_sequences) for params in requests)])
    return {
        "max_logprobs": max([0, *(params.logprobs or 0 for params in requests)]),
        "max_logprob_token_ids": max([0, *(len(params.logprob_token_ids) for params in requests)]),
        "max_banned_sequences": min(sequences, MAX_BANNED_SEQUENCES),
    }
