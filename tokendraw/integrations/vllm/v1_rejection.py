"""Speculative decoding under V1: a draft is accepted if it is the token that tokendraw draws."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.rejection_sampler import RejectionSampler

from .drawing import certain_of, check_rejection_method, processed_logits
from .v1_sampler import Keys


class TokendrawRejectionSampler(RejectionSampler):
    def __init__(self, sampler: Any, spec_config: Any = None, *args: Any, **kwargs: Any) -> None:
        check_rejection_method(spec_config)
        super().__init__(sampler, spec_config, *args, **kwargs)
        self.seq_lens: Tensor | None = None  # the runner's own
        self._processed: Tensor | None = None

    def forward(
        self, metadata: Any, draft_probs: Tensor | None, logits: Tensor, sampling_metadata: Any
    ) -> Any:
        requests = len(metadata.num_draft_tokens)
        keys = self.sampler.keys(sampling_metadata.generators, requests, logits.device)
        if self.seq_lens is not None:
            # Under async scheduling, only the device knows how many drafts were last accepted.
            keys = keys._replace(steps=self.seq_lens[:requests].long())
        self.sampler.pinned_keys = keys
        try:
            # The rule's own noise decides nothing now, and CPU generators cannot make it on a GPU.
            unseeded = replace(sampling_metadata, generators={})
            return super().forward(metadata, draft_probs, logits, unseeded)
        finally:
            self.sampler.pinned_keys = self._processed = None

    def apply_logits_processors(
        self, logits: Tensor, sampling_metadata: Any, metadata: Any
    ) -> Tensor:
        logits = super().apply_logits_processors(logits, sampling_metadata, metadata)
        counts, sampler = np.array(metadata.num_draft_tokens), self.sampler
        owners = np.arange(len(counts)).repeat(counts)
        before_bonus = counts.cumsum()[owners] - np.arange(len(owners))
        layout = torch.from_numpy(np.stack([owners, before_bonus]))
        slots, offsets = layout.to(logits.device, non_blocking=True)
        keys = Keys(sampler.pinned_keys.seeds, sampler.pinned_keys.steps[slots] - offsets)
        temperature = sampler.temperature(sampling_metadata, len(counts), logits.device)
        batch, drawn = sampler.draw(logits, sampling_metadata, slots, keys, temperature)
        if self.is_processed_logprobs_mode and sampling_metadata.max_num_logprobs is not None:
            self._processed = processed_logits(logits, batch, drawn)
        return certain_of(drawn.tokens, logits)

    def _get_logprobs_tensors(
        self, count: int, metadata: Any, logits: Tensor, target_logits: Tensor, *rest: Any
    ) -> Any:
        reported = target_logits if self._processed is None else self._processed
        return super()._get_logprobs_tensors(count, metadata, logits, reported, *rest)
