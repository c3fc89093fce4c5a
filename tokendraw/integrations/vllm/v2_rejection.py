"""Speculative decoding under V2: a draft is accepted if it is the token that tokendraw draws."""

import copy
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from .drawing import check_rejection_method
from .v2_assisted import Rows


class TokendrawRejectionSampler(RejectionSampler):
    sampler: Any

    def __init__(self, sampler: Any, spec_config: Any, *args: Any, **kwargs: Any) -> None:
        check_rejection_method(spec_config)
        super().__init__(sampler, spec_config, *args, **kwargs)

    def __call__(
        self, logits: Tensor, input_batch: Any, draft_logits: Any = None, *invalid_drafts: Any
    ) -> Any:
        """Releases up to 0.33 flag the drafts that a grammar rules out."""

        def assisted(*call: Any) -> Any:
            return RejectionSampler.__call__(self, *call, draft_logits, *invalid_drafts)

        return self.sampler.run(logits, input_batch, assisted, self, *invalid_drafts)

    def _verify(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """In an assisted step, vLLM's own rule judges the drafts against the drawn tokens."""
        sampler, reported = self.sampler, []

        def drawn_target(logits: Tensor, *rows: Any) -> Tensor:
            where = Rows(*rows)
            target, processed = sampler.target(sampler.edit(logits, where), where)
            reported.append(processed)
            return target

        self.sampler = copy.copy(sampler)
        self.sampler.apply_sampling_params = drawn_target
        try:
            _, *outcome = super()._verify(*args, **kwargs)
        finally:
            self.sampler = sampler
        return reported[0], *outcome
