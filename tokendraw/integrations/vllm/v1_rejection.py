"""Speculative decoding under V1: a draft is accepted if it is the token that tokendraw draws."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.rejection_sampler import RejectionSampler

from .drawing import certain_of, check_rejection_method, processed_logits


class TokendrawRejectionSampler(RejectionSampler):
    def __init__(self, sampler: Any, spec_config: Any = None, *args: Any, **kwargs: Any) -> None:
        check_rejection_method(spec_config)
        super().__init__(sampler, spec_config, *args, **kwargs)
        self._processed: Tensor | None = None

    def forward(
        self, metadata: Any, draft_probs: Tensor | None, logits: Tensor, sampling_metadata: Any
    ) -> Any:
        requests = len(metadata.num_draft_tokens)
        self.sampler.bonus_batch = self.sampler.batch(sampling_metadata, requests, logits.device)
        # The draws are made here, so vLLM has only to compare tokens, as for a greedy batch.
        remainder = replace(sampling_metadata, all_greedy=True, all_random=False, generators={})
        try:
            return super().forward(metadata, draft_probs, logits, remainder)
        finally:
            self.sampler.bonus_batch = self._processed = None

    def apply_logits_processors(
        self, logits: Tensor, sampling_metadata: Any, metadata: Any
    ) -> Tensor:
        logits = super().apply_logits_processors(logits, sampling_metadata, metadata)
        counts, bonus = np.array(metadata.num_draft_tokens), self.sampler.bonus_batch
        owners = np.arange(len(counts)).repeat(counts)
        before_bonus = counts.cumsum()[owners] - np.arange(len(owners))
        layout = torch.from_numpy(np.stack([owners, before_bonus]))
        slots, offsets = layout.to(logits.device, non_blocking=True)
        batch = replace(bonus, slots=slots, steps=bonus.steps[slots] - offsets)
        drawn = self.sampler.drawer.draw(logits, batch, logits.shape[1])
        if self.is_processed_logprobs_mode and sampling_metadata.max_num_logprobs is not None:
            self._processed = processed_logits(logits, batch, drawn)
        return certain_of(drawn.tokens, logits)

    def _get_logprobs_tensors(
        self, count: int, metadata: Any, logits: Tensor, target_logits: Tensor, *rest: Any
    ) -> Any:
        reported = target_logits if self._processed is None else self._processed
        return super()._get_logprobs_tensors(count, metadata, logits, reported, *rest)
