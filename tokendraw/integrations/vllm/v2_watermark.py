"""Under vLLM's watermark, marked requests keep vLLM's draw and the others get tokendraw's."""

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.worker.gpu.sample.sampler import Sampler

from .v2_assisted import Rows
from .v2_sampler import TokendrawSampler


class TokendrawWatermarkSampler(GPUWatermarkSampler, TokendrawSampler):
    def is_watermarked(self, params: Any) -> bool:
        return bool(params.watermarking) and params.temperature != 0

    def choose(self, edited: Tensor, rows: Rows, reports: bool) -> tuple[Tensor, Tensor]:
        tokens, processed = super().choose(edited, rows, reports)
        if (marked := self._marked(rows)) is None:
            return tokens, processed
        view = copy.copy(self)  # vLLM's own draw, without a second round of edits
        view.apply_sampling_params = lambda *args, **kwargs: self._scaled(edited, rows)
        marked_tokens, marked_logits = Sampler.sample(view, edited, *rows, return_logprobs=reports)
        if reports:
            processed = torch.where(marked[:, None], marked_logits, processed)
        return torch.where(marked, marked_tokens, tokens), processed

    def target(self, edited: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        if (marked := self._marked(rows)) is None:
            return super().target(edited, rows)
        stock = self.sampling_states.apply_top_k_top_p(
            self._scaled(edited, rows), rows.expanded_idx_mapping, rows.idx_mapping_np
        )
        target, processed = super().target(edited, rows)
        return stock.where(marked[:, None], target), stock.where(marked[:, None], processed)

    def _marked(self, rows: Rows) -> Tensor | None:
        """bool [rows], or None if no row is marked. vLLM does not mark greedy requests."""
        temperature, slots = self.sampling_states.temperature, rows.expanded_idx_mapping
        if not (self.watermarking.np & (temperature.np != 0))[rows.idx_mapping_np].any():
            return None
        return self.watermarking.gpu[slots] & (temperature.gpu[slots] != 0)

    def _scaled(self, edited: Tensor, rows: Rows) -> Tensor:
        logits, states = edited.to(torch.float32, copy=True), self.sampling_states
        states.apply_temperature(logits, rows.expanded_idx_mapping, rows.idx_mapping_np)
        states.apply_min_p(logits, rows.expanded_idx_mapping, rows.idx_mapping_np)
        return logits
