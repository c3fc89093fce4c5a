"""The V1 sampler. vLLM edits the logits and reports logprobs; tokendraw filters and draws."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import MinPLogitsProcessor
from vllm.v1.sample.sampler import Sampler

from ... import Batch
from .drawing import Drawer, Drawn, processed_logits


class Keys(NamedTuple):
    """By request: int32 [requests, 2] seeds, since Gaudi may narrow int64, and int64 steps."""

    seeds: Tensor
    steps: Tensor


class TokendrawSampler(Sampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.drawer = Drawer(masks=self.logprobs_mode.startswith("processed"))
        self.pinned_keys: Keys | None = None  # while drafts are verified
        # A stream of its own, from the engine's seed, so that tensor-parallel ranks agree.
        self._fresh = np.random.default_rng(torch.initial_seed())

    @torch.compiler.disable  # vllm-gaudi compiles the sampler, and would hold seeds as constants
    def sample(
        self, logits: Tensor, sampling_metadata: Any, logprobs_mode_override: str | None = None
    ) -> tuple[Tensor, Tensor | None]:
        rows, metadata = len(logits), sampling_metadata
        keys = self.pinned_keys or self.keys(metadata.generators, rows, logits.device)
        min_p, processors = None, metadata.logitsprocs.argmax_invariant
        temperature = self.temperature(metadata, rows, logits.device)
        if not metadata.all_greedy and any(type(p) is not MinPLogitsProcessor for p in processors):
            # Users' own processors come between the temperature and top-k.
            logits = self.apply_temperature(logits, temperature, metadata.all_random)
            for processor in processors:
                logits = processor.apply(logits)
            temperature = (temperature > 0).float()
        elif not metadata.all_greedy:
            min_p = next((p.min_p.flatten() for p in processors if p.min_p_count), None)

        slots = torch.arange(rows, device=logits.device)
        batch, drawn = self.draw(logits, metadata, slots, keys, temperature, min_p)
        mode = logprobs_mode_override or self.logprobs_mode
        reports = metadata.max_num_logprobs is not None or metadata.logprob_token_ids
        if not (reports and mode.startswith("processed")):
            return drawn.tokens, None
        scores = processed_logits(logits, batch, drawn)
        return drawn.tokens, scores if mode == "processed_logits" else self.compute_logprobs(scores)

    def draw(
        self,
        logits: Tensor,
        metadata: Any,
        slots: Tensor,
        keys: Keys,
        temperature: Tensor,
        min_p: Tensor | None = None,
    ) -> tuple[Batch, Drawn]:
        """`slots` gives the request of each row, and `keys.steps` the step of each row."""
        batch = Batch(
            slots=slots,
            steps=keys.steps,
            seed=keys.seeds,
            temperature=temperature,
            top_k=None if metadata.top_k is None else metadata.top_k.int(),
            top_p=metadata.top_p,
            min_p=min_p,
        )
        return batch, self.drawer.draw(logits, batch, logits.shape[1])

    def keys(self, generators: Mapping[int, Any], requests: int, device: torch.device) -> Keys:
        seeds = self._fresh.integers(2**64, size=requests, dtype=np.uint64)
        steps = np.zeros(requests, np.int64)
        for row, generator in generators.items():
            # The engine's warm-up brings a plain generator, which has no step.
            seeds[row], steps[row] = generator.initial_seed(), getattr(generator, "step", 0)
        words = np.stack([seeds & 0xFFFFFFFF, seeds >> 32], 1).astype(np.int32)
        return Keys(*(torch.from_numpy(a).to(device, non_blocking=True) for a in (words, steps)))

    @staticmethod
    def temperature(metadata: Any, requests: int, device: torch.device) -> Tensor:
        if metadata.all_greedy:
            return torch.zeros(requests, dtype=torch.float32, device=device)
        return metadata.temperature.clamp(min=0)  # a runner may mark greedy rows with -1
