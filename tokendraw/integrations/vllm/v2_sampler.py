"""The V2 sampler. vLLM edits the logits and reports logprobs; tokendraw filters and draws.

A batch with no edits is drawn from the model's own logits, with no copy. Widening them to float32
is exact, so a neighbour that needs edits changes no token.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler

from ... import Batch
from .drawing import Drawer, certain_of, processed_logits


class Rows(NamedTuple):
    """What vLLM passes along with the logits, in its order."""

    expanded_idx_mapping: Tensor
    idx_mapping: Tensor
    idx_mapping_np: np.ndarray
    pos: Tensor
    input_ids: Tensor
    expanded_local_pos: Tensor
    seq_lens_upper_bound_np: np.ndarray


class TokendrawSampler(Sampler):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self._needs_edits = np.zeros_like(self.needs_logits_processing)
        self._drawer = Drawer(
            masks=self.return_sampling_mask or self.logprobs_mode.startswith("processed")
        )
        device = self.sampling_states.seeds.gpu.device
        self._drawer.prepare(vllm_config, device, vllm_config.model_config.head_dtype)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        Sampler.add_request(self._editor(), req_idx, sampling_params)
        self.needs_logits_processing[req_idx] = True  # for any other user of vLLM's pipeline

    def sample(
        self, logits: Tensor, *rows: Any, return_logprobs: bool = False
    ) -> tuple[Tensor, Tensor]:
        reports = return_logprobs and self.logprobs_mode.startswith("processed")
        where = Rows(*rows)
        return self.choose(self.edit(logits, where), where, reports or self.return_sampling_mask)

    def edit(self, logits: Tensor, rows: Rows) -> Tensor:
        """All that vLLM does before the temperature, on a copy; or `logits`, if that is nothing."""
        if not self._needs_edits[rows.idx_mapping_np].any():
            return logits
        return Sampler.apply_sampling_params(self._editor(), logits, *rows, skip_top_k_top_p=True)

    def choose(self, edited: Tensor, rows: Rows, reports: bool) -> tuple[Tensor, Tensor]:
        """The tokens, and the logits that they were drawn from, if vLLM `reports` on those."""
        states = self.sampling_states
        batch = Batch(
            slots=rows.expanded_idx_mapping.long(),
            steps=rows.pos.long() + 1,  # `pos` is that of the input token
            seed=states.seeds.gpu,
            temperature=states.temperature.gpu,
            top_k=states.top_k.gpu,
            top_p=states.top_p.gpu,
            min_p=states.min_p.gpu,
        )
        drawn = self._drawer.draw(edited, batch, min(states.vocab_size, edited.shape[1]))
        return drawn.tokens, processed_logits(edited, batch, drawn) if reports else edited

    def target(self, edited: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The logits to verify drafts against, and those to report on."""
        reports = self.return_sampling_mask or self.logprobs_mode.startswith("processed")
        tokens, processed = TokendrawSampler.choose(self, edited, rows, reports)
        return certain_of(tokens, edited), processed

    def _editor(self) -> Any:
        """A view of this sampler for which vLLM's own pipeline consists of the edits alone."""
        view = copy.copy(self)
        view.sampling_states = _WithoutFilters(self.sampling_states)
        view.needs_logits_processing = self._needs_edits
        return view


class _WithoutFilters:
    def __init__(self, states: Any) -> None:
        self._states = states

    def add_request(self, *args: Any) -> bool:
        self._states.add_request(*args)
        return False

    def apply_temperature(self, *args: Any) -> None:
        """Left to the draw, as is min-p."""

    apply_min_p = apply_temperature

    def __getattr__(self, name: str) -> Any:
        return getattr(self._states, name)
