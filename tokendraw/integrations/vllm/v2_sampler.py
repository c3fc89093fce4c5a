"""The V2 sampler. A step is tokendraw's alone, unless a request in it needs vLLM's own code."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.output import (
    MAX_COMPACT_SUPPORT,
    SamplerOutput,
    SamplingMaskTensors,
)
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState

from ... import BackendError, SamplerConfig
from ...interface.limits import MAX_HISTORY, MAX_LOGPROBS
from ..deferring import computed
from .drawing import logger
from .v2_assisted import AssistedSampler
from .v2_requests import Arrival, Requests
from .v2_step import Outputs, Step, masks_by_slot

_MIRRORED = (LogitBiasState, PenaltiesState, BadWordsState)
_HISTORY_TOKENS = 2**28  # of all slots together, at 5 bytes each


class TokendrawSampler(AssistedSampler):
    """vLLM's own state is kept up too, so either kind of step can follow the other."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.always_assisted = False
        self.screened_rows: int | None = None  # set as the head is made
        self._tokens: Sequence[int] = ()
        self._editors: list[object] = []
        # Neither the request's tokens nor which editors took it on reach `add_request`.
        _observe(self.req_states, self._note_tokens)
        for editor in (*self.logits_processors, self.thinking_budget_state):
            _observe(editor, self._note_editor)

    def prepare(self) -> None:
        """Compile, and take all the memory that is kept from step to step."""
        super().prepare()
        _ = self._own

    @property
    def step(self) -> Step | None:
        return self._own and self._own[1]

    def may_screen(self, input_batch: Any) -> bool:
        """Other steps are spared the cost of deferring their logits."""
        if self._own is None or input_batch.logits_indices.shape[0] > (self.screened_rows or 0):
            return False
        return not self._own[0].needs(input_batch.idx_mapping_np).featured

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        self._editors.clear()
        super().add_request(req_idx, sampling_params)
        self.needs_edits[req_idx] = bool(self._editors)
        if self._own is not None:
            self._own[0].add(req_idx, self._arrival(req_idx, sampling_params))
        self._tokens = ()

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        if self._own is not None:
            self._own[0].send()

    def __call__(self, logits: Tensor, input_batch: Any) -> SamplerOutput:
        return self.run(logits, input_batch, super().__call__)

    def run(
        self,
        logits: Tensor,
        input_batch: Any,
        assisted: Callable[[Tensor, Any], SamplerOutput],
        verifier: Any = None,
        invalid_drafts: Tensor | None = None,
    ) -> SamplerOutput:
        """One step. `verifier` is vLLM's rejection sampler, if the batch has drafts."""
        if self._own is None:
            return assisted(computed(logits), input_batch)
        requests, step = self._own
        needs = requests.needs(input_batch.idx_mapping_np)
        ours = step.fits(logits) and not self.always_assisted
        if ours and needs.lengths is not None:
            lengths = _lengths(input_batch)
            ours = bool(((needs.lengths[0] <= lengths) & (lengths <= needs.lengths[1])).all())
        if not ours:
            return assisted(computed(logits), input_batch)
        prefill_lens, verifies = self.req_states.prefill_len.gpu, verifier is not None
        outputs = step(logits, input_batch, prefill_lens, needs, verifies, invalid_drafts)
        return self._as_vllm_output(outputs, logits, input_batch, verifier)

    def commit(self, input_batch: Any, output: SamplerOutput) -> None:
        """Append a step's tokens. It is the whole batch's, where ranks may have shared it out."""
        if self._own is None:
            return
        requests, slots = self._own[0], input_batch.idx_mapping_np
        if (needs := requests.needs(slots)).has_history:
            if input_batch.has_prefill:
                unfinished = _lengths(input_batch) < self.req_states.prefill_len.np[slots]
                slots = np.where(unfinished, -1, slots)
            requests.commit(needs, slots, output.sampled_token_ids, output.num_sampled)

    def is_watermarked(self, params: Any) -> bool:
        return False

    @cached_property
    def _own(self) -> tuple[Requests, Step] | None:
        states, model = self.req_states, self.vllm_config.model_config
        drafts, features = states.num_speculative_steps, ["penalties", "bias", "constraints"]
        features += ["logprobs"] + ["speculation"] * bool(drafts)
        listed = MAX_LOGPROBS if model.max_logprobs < 0 else model.max_logprobs
        try:
            config = SamplerConfig(
                vocab_size=states.vocab_size,
                max_requests=states.max_num_reqs,
                dtypes=[model.head_dtype],
                features=features + ["masks"] * self.return_sampling_mask,
                max_history=min(
                    states.max_model_len, _HISTORY_TOKENS // states.max_num_reqs, MAX_HISTORY
                ),
                logprobs_mode=f"vllm:{self.logprobs_mode}",
                max_logprobs=min(max(listed, 1), MAX_LOGPROBS),
                max_logprob_token_ids=MAX_LOGPROB_TOKEN_IDS,
                mask_width=MAX_COMPACT_SUPPORT,
                max_drafts=drafts or 1,
            )
            lookahead = (drafts + 1) * (self.vllm_config.max_concurrent_batches + 1)
            requests = Requests(config, states.device, lookahead)
            return requests, Step(config, requests.settings)
        except (BackendError, ValueError) as cause:
            logger.warning("tokendraw only filters and draws, and vLLM does the rest: %s", cause)
            return None

    def _arrival(self, slot: int, params: Any) -> Arrival | None:
        """None for a request that needs vLLM's own code at every step."""
        thinking, others = {}, [e for e in self._editors if type(e) not in _MIRRORED]
        if others == [self.thinking_budget_state] and (thinking := self._thinking(params)):
            others = []
        if others or params.trace_decode_token_ids is not None or self.is_watermarked(params):
            return None
        seed, prompt_length = (
            self.sampling_states.seeds.np[slot],
            self.req_states.prompt_len.np[slot],
        )
        return Arrival(params, int(seed), self._tokens, int(prompt_length), thinking)

    def _thinking(self, params: Any) -> dict[str, Any]:
        """Nothing where it would differ: processed modes show the 1e9 that vLLM forces with."""
        reasoning = self.vllm_config.reasoning_config
        end = reasoning.reasoning_end_token_ids
        if self.reports_processed or end != reasoning.natural_reasoning_end_token_ids:
            return {}
        return {
            "thinking_budget": params.thinking_token_budget,
            "thinking_start_ids": reasoning.reasoning_start_token_ids,
            "thinking_end_ids": end,
        }

    def _as_vllm_output(
        self, outputs: Outputs, logits: Tensor, input_batch: Any, verifier: Any
    ) -> SamplerOutput:
        logprobs = masks = None
        if outputs.logprobs is not None:
            starts: tuple[Any, ...] = ()
            if logits.shape[0] != input_batch.num_reqs:
                on_device = verifier.enable_adaptive_verification  # the host's are then stale
                starts = (
                    (None, input_batch.cu_num_logits.clone())
                    if on_device
                    else (input_batch.cu_num_logits_np.tolist(),)
                )
            logprobs = LogprobsTensors(*outputs.logprobs, *starts)
        if outputs.masks is not None:
            widest = int(self.sampling_states.top_k.np[input_batch.idx_mapping_np].max())
            first_rows, slots = input_batch.cu_num_logits[:-1], outputs.sampled.shape[1]
            parts = masks_by_slot(outputs.masks, widest, first_rows, outputs.num_sampled, slots)
            masks = SamplingMaskTensors(*parts, outputs.masks.vocab_size, slots)
        return SamplerOutput(
            sampled_token_ids=outputs.sampled,
            logprobs_tensors=logprobs,
            num_nans=get_num_nans(logits) if self.compute_nans else None,
            num_sampled=outputs.num_sampled,
            num_rejected=outputs.num_rejected,
            sampling_mask_tensors=masks,
        )

    def _note_tokens(self, _: object, __: object, arguments: dict[str, Any]) -> None:
        self._tokens = arguments["all_token_ids"]

    def _note_editor(self, editor: object, took_it_on: object, _: object) -> None:
        if took_it_on:
            self._editors.append(editor)


def _lengths(input_batch: Any) -> np.ndarray:
    """Exact in a prefill. Later they count drafts that the device may have turned down."""
    return input_batch.seq_lens_cpu_upper_bound.numpy()[: input_batch.num_reqs]


def _observe(owner: Any, note: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    """After each `owner.add_request`, call `note` with the owner, the result and the keywords."""
    add_request = owner.add_request

    def observed(*args: Any, **kwargs: Any) -> Any:
        result = add_request(*args, **kwargs)
        note(owner, result, kwargs)
        return result

    owner.add_request = observed
