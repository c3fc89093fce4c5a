"""The V1 sampler. vLLM edits the logits and reports logprobs; tokendraw filters and draws."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import Batch
from .drawing import Drawer, processed_logits


@cache
def sampler_class(base: type) -> type:
    """A subclass of the `Sampler` that a runner imported: vLLM's, or vllm-gaudi's copy of it."""
    return type("TokendrawSampler", (Drawing, base), {"__module__": __name__})


class Drawing:
    """The methods that go in front of a V1 `Sampler`'s."""

    logprobs_mode: str
    apply_temperature: Any
    compute_logprobs: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.drawer = Drawer(masks=self.logprobs_mode.startswith("processed"))
        self.bonus_batch: Batch | None = None  # set while drafts are verified
        self.seq_lens: Tensor | None = None  # the runner's own, in an engine with drafts
        # A stream of its own, from the engine's seed, so that tensor-parallel ranks agree.
        self._fresh = np.random.default_rng(torch.initial_seed())

    @torch.compiler.disable  # vllm-gaudi compiles the sampler, and would hold seeds as constants
    def sample(
        self, logits: Tensor, sampling_metadata: Any, logprobs_mode_override: str | None = None
    ) -> tuple[Tensor, Tensor | None]:
        metadata = sampling_metadata
        batch = self.bonus_batch or self.batch(metadata, len(logits), logits.device)
        processors = () if metadata.all_greedy else metadata.logitsprocs.argmax_invariant
        if any(type(processor).__name__ != "MinPLogitsProcessor" for processor in processors):
            # Users' own processors come after the temperature and min-p, and before top-k.
            logits = self.apply_temperature(logits, metadata.temperature, metadata.all_random)
            for processor in processors:
                logits = processor.apply(logits)
            batch = replace(batch, temperature=(metadata.temperature > 0).float())
        elif processors and processors[0].min_p_count:
            batch = replace(batch, min_p=processors[0].min_p.flatten())

        drawn = self.drawer.draw(logits, batch, logits.shape[1])
        mode = logprobs_mode_override or self.logprobs_mode
        reports = metadata.max_num_logprobs is not None or metadata.logprob_token_ids
        if not (reports and mode.startswith("processed")):
            return drawn.tokens, None
        scores = processed_logits(logits, batch, drawn)
        return drawn.tokens, scores if mode == "processed_logits" else self.compute_logprobs(scores)

    def batch(self, metadata: Any, requests: int, device: torch.device) -> Batch:
        """A row for each request, with the seed and step of its generator, or a fresh seed."""
        seeds = self._fresh.integers(2**64, size=requests, dtype=np.uint64)
        steps = np.zeros(requests, np.int64)
        for row, generator in metadata.generators.items():
            # The engine's warm-up brings a plain generator, which has no step.
            seeds[row], steps[row] = generator.initial_seed(), getattr(generator, "step", 0)
        halves = seeds.astype("<u8").view("<i4").astype(np.int32)  # Gaudi may narrow an int64
        if metadata.all_greedy:
            temperature = torch.zeros(requests, dtype=torch.float32, device=device)
        else:
            temperature = metadata.temperature.clamp(min=0)  # a runner may mark greedy with -1
        # Under async scheduling, only the device knows how many drafts were last accepted.
        positions = torch.from_numpy(steps) if self.seq_lens is None else self.seq_lens[:requests]
        return Batch(
            slots=torch.arange(requests, device=device),
            steps=positions.to(device, torch.int64, non_blocking=True),
            seed=torch.from_numpy(halves.reshape(-1, 2)).to(device, non_blocking=True),
            temperature=temperature,
            top_k=None if metadata.top_k is None else metadata.top_k.int(),
            top_p=metadata.top_p,
        )
