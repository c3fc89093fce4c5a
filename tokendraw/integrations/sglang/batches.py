"""Shows SGLang's settings to a sampler as a `Batch`."""

from functools import lru_cache
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ... import Batch
from ...interface.limits import FLOAT32_MAX


class Batches:
    """SGLang hands over the same tensors until its requests change, so one batch serves until then.

    A step then costs one small launch, for its steps or its seeds.
    """

    def __init__(self) -> None:
        self._sources: tuple[Tensor | None, ...] = (None,)
        self._listed: int | None = None
        self._buffers = lru_cache(maxsize=1024)(_buffers)

    def of(self, info: Any, positions: Tensor, listed: int | None) -> Batch:
        """`listed` is every row's `Batch.logprobs`, or None for a sampler without logprobs."""
        seeds = info.sampling_seeds
        sources = info.temperatures, info.top_ks, info.top_ps, info.min_ps, seeds
        if listed != self._listed or not all(map(is_, sources, self._sources)):
            self._batch = self._build(info, listed)
            self._sources, self._listed = sources, listed
        batch = self._batch
        if seeds is not None:
            torch.add(positions, 1, out=batch.steps)  # a position is that of the input token
        elif not info.facts.all_greedy:
            batch.seed.random_()  # SGLang gives torch's generator one seed on all ranks
        return batch

    def _build(self, info: Any, listed: int | None) -> Batch:
        top_k, seeds = info.top_ks, info.sampling_seeds
        slots, steps, own_seeds, logprobs = self._buffers(len(top_k), top_k.device, listed)
        # An all-greedy batch has its logprobs at temperature 1. A huge one has become inf.
        greedy = info.facts.all_greedy
        temperature = None if greedy else info.temperatures.view(-1).clamp(max=FLOAT32_MAX)
        return Batch(
            slots=slots,
            steps=steps,
            seed=own_seeds if seeds is None else seeds,
            temperature=temperature,
            top_k=top_k,
            top_p=info.top_ps,
            min_p=info.min_ps,
            logprobs=logprobs,
        )


@torch.inference_mode(False)  # so that a step may write to them in any mode
def _buffers(
    rows: int, device: torch.device, listed: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    slots = torch.arange(rows, device=device)
    logprobs = None if listed is None else torch.full_like(slots, listed, dtype=torch.int32)
    return slots, torch.zeros_like(slots), torch.zeros_like(slots), logprobs
