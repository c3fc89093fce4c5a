"""Speculative decoding under V2: a draft is accepted if it is the token that tokendraw draws."""

import copy
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from .drawing import check_rejection_method
from .v2_sampler import Rows


class TokendrawRejectionSampler(RejectionSampler):
    def __init__(self, sampler: Any, spec_config: Any, *args: Any, **kwargs: Any) -> None:
        check_rejection_method(spec_config)
        super().__init__(sampler, spec_config, *args, **kwargs)

    def _verify(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        sampler: Any = self.sampler
        reported = []

        def drawn_target(logits: Tensor, *rows: Any) -> Tensor:
            where = Rows(*rows)
            target, processed = sampler.target(sampler.edit(logits, where), where)
            reported.append(processed)
            return target

        self.sampler: Any = copy.copy(sampler)
        self.sampler.apply_sampling_params = drawn_target
        try:
            _, *outcome = super()._verify(*args, **kwargs)
        finally:
            self.sampler = sampler
        return reported[0], *outcome
