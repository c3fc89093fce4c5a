"""Adds the logprobs and the masks of a loop's steps to the output of `generate`."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import SamplingMasks
from .draw import Draw

# By name in the output: the field of `Logprobs`, and what a position past a row's end holds.
_LOGPROBS = {
    "logprobs": ("chosen", 0),
    "ranks": ("rank", 0),
    "top_ids": ("top_ids", -1),
    "top_logprobs": ("top", -math.inf),
    "named_logprobs": ("named", -math.inf),
    "entropy": ("entropy", 0),
}


def add_reports(output: Any, draw: Draw) -> None:
    written = output.sequences[:, draw.plan.width :]
    results = draw.results[: written.shape[1]]  # a loop may have undone its last step
    ended = torch.stack([result.tokens for result in results], 1) != written
    if (ends := draw.plan.config._eos_token_tensor) is not None:
        ended[:, 1:] |= torch.isin(written[:, :-1], ends.to(written.device))
    ended = ended.cumsum(1) > 0

    def joined(part: str, field: str, blank: float) -> Tensor:
        values = torch.stack([getattr(getattr(result, part), field) for result in results], 1)
        return values.masked_fill_(ended if values.ndim == 2 else ended[:, :, None], blank)

    for name, (field, blank) in _LOGPROBS.items():
        first = getattr(results[0].logprobs, field, None)
        if first is not None and first.numel():
            output[name] = joined("logprobs", field, blank)
    if "mask_width" in draw.plan.added and (masks := results[0].masks) is not None:
        output["masks"] = SamplingMasks(
            counts=joined("masks", "counts", 0).flatten(0, 1),
            token_ids=joined("masks", "token_ids", -1).flatten(0, 1),
            packed=joined("masks", "packed", 0).flatten(0, 1),
            vocab_size=masks.vocab_size,
        )
