"""The last logits processor of a call to `generate`, which draws the token."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import RequestTable, SamplerConfig, SamplingParams, create_sampler


class Draw:
    """Returns scores in which the drawn token alone is finite."""

    def __init__(self, seed: int | Sequence[int | None] | None, backend: str | None) -> None:
        self._seed, self._backend = seed, backend
        self._params: SamplingParams | None = None

    def start(self, params: SamplingParams, prompt_lengths: int | list[int], config: Any) -> None:
        """Take the call's settings. The sampler waits for the first scores' shape and device."""
        self._params, self._prompt_lengths = params, prompt_lengths
        self._samples_each = config.num_return_sequences or 1
        self._reports_scores = bool(config.output_scores and config.return_dict_in_generate)
        self._renormalizes = bool(config.renormalize_logits)
        self._table: RequestTable | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._params is None:
            raise ValueError("this model's generate has a loop of its own, which tokendraw lacks")
        if self._table is None:
            self._table = self._admit(self._params, scores)
        result = self._sampler.sample(scores, self._batch).check()
        self._table.commit(self._batch, result)
        self._choice = torch.full_like(scores, -math.inf).scatter_(1, result.tokens[:, None], 0)
        if self._reports_scores:
            if result.masks is not None:
                scores = scores.masked_fill(~result.masks.to_dense(), -math.inf)
                scores = scores / self._params.temperature
            self._scores = scores.log_softmax(1) if self._renormalizes else scores
        return self._choice

    def restore_scores(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        """A stopping rule that never stops.

        It runs once the loop has read the token, and writes the scores that were drawn from over
        those that the loop stored, for later rules and for the caller.
        """
        self._choice.copy_(self._scores)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def _admit(self, params: SamplingParams, scores: Tensor) -> RequestTable:
        rows, vocab_size = scores.shape
        prompts = rows // self._samples_each
        seeds = self._seed if isinstance(self._seed, Sequence) else [self._seed] * prompts
        if len(seeds) != prompts:
            raise ValueError(
                f"seed has {len(seeds)} values for {prompts} prompts; give one, or one for each"
            )
        needs_masks = self._reports_scores and params.temperature > 0
        config = SamplerConfig(
            vocab_size=vocab_size,
            max_requests=rows,
            dtypes=[scores.dtype],
            features=[*params.features(), *["masks"] * needs_masks],
            # The orders differ in these two alone, and not every backend has a second order.
            order="transformers" if params.min_p > 0 and params.top_p < 1 else "vllm",
            mask_width=0,
        )
        self._sampler = create_sampler(scores.device, config, backend=self._backend)
        table = RequestTable(config, scores.device, backend=self._backend)
        slots = []
        for row, length in enumerate(np.broadcast_to(self._prompt_lengths, rows)):
            prompt, sample_index = divmod(row, self._samples_each)
            request = replace(params, seed=seeds[prompt], sample_index=sample_index)
            slots.append(table.add(request, np.zeros(length, np.int32)))  # only its length counts
        self._batch = table.batch(slots)
        return table
