"""V2's steps that need vLLM's own code: it edits and reports, and tokendraw filters and draws.

The edits are made on a float32 copy. Widening is exact, so that changes no neighbour's token.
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


class AssistedSampler(Sampler):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.vllm_config = vllm_config
        self.needs_edits = np.zeros_like(self.needs_logits_processing)
        self.reports_processed = self.logprobs_mode.startswith("processed")
        self._drawer = Drawer(masks=self.reports_processed)

    def prepare(self) -> None:
        dtype = self.vllm_config.model_config.head_dtype
        self._drawer.prepare(self.vllm_config, self.req_states.device, dtype)

    def sample(
        self, logits: Tensor, *rows: Any, return_logprobs: bool = False
    ) -> tuple[Tensor, Tensor]:
        reports = self.return_sampling_mask or (return_logprobs and self.reports_processed)
        where = Rows(*rows)
        return self.choose(self.edit(logits, where), where, reports)

    def edit(self, logits: Tensor, rows: Rows) -> Tensor:
        """All that vLLM does before the temperature, on a copy; or `logits`, if that is nothing."""
        view = copy.copy(self)
        view.sampling_states, view.needs_logits_processing = _NO_FILTERS, self.needs_edits
        return Sampler.apply_sampling_params(view, logits, *rows, skip_top_k_top_p=True)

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
        """Logits that allow only the drawn tokens, to verify drafts against; and those to report.

        They take the place of vLLM's float32 copy, if it made one.
        """
        tokens, processed = AssistedSampler.choose(self, edited, rows, self.reports_processed)
        copied = self.needs_edits[rows.idx_mapping_np].any()
        return certain_of(tokens, edited, out=edited if copied else None), processed


class _NoFilters:
    def apply_temperature(self, *args: Any) -> None:
        """Left to the draw, as is min-p."""

    apply_min_p = apply_temperature


_NO_FILTERS = _NoFilters()
