"""The draw that both runners share."""

import logging
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Batch, SamplerConfig, SamplingMasks
from ..growing import GrowingSampler

logger = logging.getLogger("vllm.tokendraw")  # under vLLM's own, to share its handlers


class Drawn(NamedTuple):
    tokens: Tensor
    masks: SamplingMasks | None


class Drawer:
    def __init__(self, *, masks: bool) -> None:
        features = ["masks"] if masks else []
        least = SamplerConfig(
            vocab_size=1, max_requests=1, dtypes=(), features=features, mask_width=0
        )
        self._sampler = GrowingSampler(least, logger)

    def prepare(self, vllm_config: Any, device: torch.device, *dtypes: torch.dtype) -> None:
        """Warm up for the engine's largest batch, so that serving compiles nothing."""
        rows = vllm_config.scheduler_config.max_num_seqs * (1 + vllm_config.num_speculative_tokens)
        vocab_size = vllm_config.model_config.get_vocab_size()
        self._sampler.fit(device, vocab_size, dtypes, max_requests=rows)

    def draw(self, logits: Tensor, batch: Batch, vocab_size: int) -> Drawn:
        rows = max(len(logits), len(batch.seed))
        sampler = self._sampler.fit(logits.device, vocab_size, [logits.dtype], max_requests=rows)
        result = sampler.sample(logits, batch)
        return Drawn(result.tokens, result.masks)


def processed_logits(logits: Tensor, batch: Batch, drawn: Drawn) -> Tensor:
    """New float32 logits as vLLM reports them: scaled, and -inf outside the support.

    As in vLLM, a greedy row is left as it is.
    """
    assert drawn.masks is not None and batch.temperature is not None
    temperature = batch.temperature[batch.slots, None]
    greedy = temperature == 0
    kept = torch.nn.functional.pad(
        drawn.masks.to_dense() | greedy, (0, logits.shape[1] - drawn.masks.vocab_size)
    )
    return (logits.float() / temperature.masked_fill(greedy, 1)).masked_fill_(~kept, -math.inf)


def certain_of(tokens: Tensor, like: Tensor, out: Tensor | None = None) -> Tensor:
    """float32 logits that allow only `tokens`, in `out` if it is given.

    Against these, vLLM's rejection rule accepts a draft exactly if it is the drawn token, and
    otherwise recovers that token. So drafts change the speed, and never the text.
    """
    out = torch.empty_like(like, dtype=torch.float32) if out is None else out
    return out.fill_(-math.inf).scatter_(1, tokens[:, None], 0)


def check_rejection_method(speculative_config: object) -> None:
    method = getattr(speculative_config, "rejection_sample_method", None)
    if method in ("fly", "synthetic"):
        raise ValueError(
            f"rejection_sample_method={method!r} accepts drafts that differ from the drawn token, "
            "which tokendraw never does; use 'standard', or unset TOKENDRAW_VLLM"
        )
