"""The draw that both runners share."""

import logging
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Batch, Sampler, SamplerConfig, SamplingMasks, create_sampler, select_backend

logger = logging.getLogger("vllm.tokendraw")  # under vLLM's own, to share its handlers


class Drawn(NamedTuple):
    tokens: Tensor
    masks: SamplingMasks | None


class Drawer:
    """Holds a warm sampler, and makes another if a batch does not fit it."""

    def __init__(self, *, masks: bool) -> None:
        self._features = ["masks"] if masks else []
        self._dtypes, self._rows = {torch.float32}, 1
        self._sampler: Sampler | None = None

    def prepare(self, vllm_config: Any, device: torch.device, *dtypes: torch.dtype) -> None:
        """Warm up for the engine's largest batch, so that serving compiles nothing."""
        rows = vllm_config.scheduler_config.max_num_seqs * (1 + vllm_config.num_speculative_tokens)
        self._create(device, vllm_config.model_config.get_vocab_size(), rows, dtypes)

    def draw(self, logits: Tensor, batch: Batch, vocab_size: int) -> Drawn:
        rows, sampler = max(len(logits), len(batch.seed)), self._sampler
        if (
            sampler is None
            or rows > self._rows
            or logits.dtype not in self._dtypes
            or (vocab_size, logits.device) != (sampler.config.vocab_size, sampler.device)
        ):
            sampler = self._create(logits.device, vocab_size, rows, [logits.dtype])
        result = sampler.sample(logits, batch)
        return Drawn(result.tokens, result.masks)

    def _create(
        self, device: torch.device, vocab_size: int, rows: int, dtypes: Collection[torch.dtype]
    ) -> Sampler:
        self._rows = max(self._rows, rows)
        self._dtypes.update(dtypes)
        config = SamplerConfig(
            vocab_size=vocab_size,
            max_requests=self._rows,
            dtypes=self._dtypes,
            features=self._features,
            mask_width=0,
        )
        backend = select_backend(device, config).name
        self._sampler = create_sampler(device, config, backend=backend)
        self._sampler.warmup()
        logger.info("tokendraw samples up to %d rows with its %s backend", self._rows, backend)
        return self._sampler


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
