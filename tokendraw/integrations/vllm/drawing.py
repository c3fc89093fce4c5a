"""The draw that both runners share."""

import logging
import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ... import Batch, Sampler, SamplerConfig, SamplingMasks, create_sampler, select_backend

_logger = logging.getLogger("vllm.tokendraw")  # under vLLM's own, to share its handlers


class Drawn(NamedTuple):
    tokens: Tensor
    masks: SamplingMasks | None


class Drawer:
    """Holds a warm sampler, and makes another if a batch outgrows it.

    vLLM's profiling run comes first and has the largest batch, so that serving compiles nothing.
    """

    def __init__(
        self, *, masks: bool, dtypes: Collection[torch.dtype] = (), max_rows: int = 1
    ) -> None:
        self._features = ["masks"] if masks else []
        self._dtypes, self._rows = set(dtypes), max_rows
        self._sampler: Sampler | None = None

    def draw(self, logits: Tensor, batch: Batch, vocab_size: int) -> Drawn:
        result = self._fitting(logits, batch, vocab_size).sample(logits, batch)
        return Drawn(result.tokens, result.masks)

    def _fitting(self, logits: Tensor, batch: Batch, vocab_size: int) -> Sampler:
        rows, sampler = max(len(logits), len(batch.seed)), self._sampler
        if (
            sampler is not None
            and rows <= sampler.config.max_rows
            and logits.dtype in sampler.config.dtypes
            and (vocab_size, logits.device) == (sampler.config.vocab_size, sampler.device)
        ):
            return sampler
        self._rows = max(self._rows, 1 << (rows - 1).bit_length())
        self._dtypes.add(logits.dtype)
        config = SamplerConfig(
            vocab_size=vocab_size,
            max_requests=self._rows,
            dtypes=self._dtypes,
            features=self._features,
            mask_width=0,
        )
        backend = select_backend(logits.device, config).name
        self._sampler = create_sampler(logits.device, config, backend=backend)
        self._sampler.warmup()
        _logger.info("tokendraw samples up to %d rows with its %s backend", self._rows, backend)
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


def certain_of(tokens: Tensor, like: Tensor) -> Tensor:
    """float32 logits that allow only `tokens`.

    Against these, vLLM's rejection rule accepts a draft exactly if it is the drawn token, and
    otherwise recovers that token. So drafts change the speed, and never the text.
    """
    return torch.full_like(like, -math.inf, dtype=torch.float32).scatter_(1, tokens[:, None], 0)


def check_rejection_method(speculative_config: object) -> None:
    if getattr(speculative_config, "rejection_sample_method", None) == "fly":
        raise ValueError(
            "rejection_sample_method='fly' accepts drafts that differ from the drawn token, "
            "which tokendraw never does; use 'standard', or unset TOKENDRAW_VLLM"
        )
