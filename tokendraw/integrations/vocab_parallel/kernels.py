"""The three questions that are put to a backend's sampler about rows on a canvas."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.features import DEFAULT_ORDER, STATE_FEATURES
from ...interface.result import SampleResult
from ...interface.state import Real
from ...registry.selection import create_sampler

BANNING = frozenset({"constraints", "grammar", "forcing"})


class Kernels:
    """One sampler answers all three, so that few variants are compiled. Each applies the edits."""

    def __init__(
        self,
        device: torch.device,
        config: SamplerConfig,
        max_top_k: int | None,
        backend: str | None,
    ) -> None:
        features, searching = set(config.features) - {"logprobs", "entropy"}, max_top_k is None
        mode = config.logprobs_mode if "logprobs" in config.features else "raw"
        features = features - {"filters", "orders"} if searching else features | {"logprobs"}
        reads_bans = (searching or mode == "temperature") and features & BANNING
        if reads_bans or (not searching and mode == "processed"):
            features.add("masks")
        self.sampler = create_sampler(
            device,
            replace(
                config,
                features=features,
                order=DEFAULT_ORDER if searching else config.order,
                logprobs_mode="temperature",
                max_logprobs=max_top_k or 0,
                max_logprob_token_ids=0,
                mask_width=0,
            ),
            backend=backend,
        )
        self._ones = torch.ones(config.max_requests, dtype=torch.int32, device=device)
        self._no_logprobs = None if searching else -self._ones

    def likeliest(self, rows: Tensor, batch: Batch) -> Tensor:
        """int32 [rows, max_top_k]: the first ids in the order, and then -1s."""
        greedy = self._ones[: len(batch.seed)]
        logprobs = self._sample(rows, batch, top_k=greedy, logprobs=None).logprobs
        assert logprobs is not None
        return logprobs.top_ids

    def survey(self, rows: Tensor, batch: Batch) -> SampleResult:
        """Its masks hold the tokens that the edits leave possible."""
        return self._sample(rows, batch, extra_filters=False)

    def draw(self, rows: Tensor, batch: Batch, *, filtered: bool) -> SampleResult:
        names = ("temperature", "top_k", "top_p", "min_p") if filtered else ("temperature",)
        settings = {name: getattr(batch, name) for name in names}
        return self._sample(rows, batch, extra_filters=filtered, **settings)

    def _sample(
        self, rows: Tensor, batch: Batch, extra_filters: bool = True, **settings: Any
    ) -> SampleResult:
        config, state = self.sampler.config, batch.state
        if state is not None:
            reals = state.reals
            if "filters" in config.features and not extra_filters:
                reals = reals.clone()
                reals[:, Real.TOP_N_SIGMA : Real.XTC_PROBABILITY + 1] = 0
                reals[:, Real.TYPICAL_P] = 1
            state = replace(state, config=config, reals=reals)
        if self._no_logprobs is not None:
            settings.setdefault("logprobs", self._no_logprobs[: len(batch.seed)])
        own = Batch(
            slots=batch.slots,
            steps=batch.steps,
            seed=batch.seed,
            sample_index=batch.sample_index,
            grammar_mask=batch.grammar_mask,
            forced_tokens=batch.forced_tokens,
            watermark_skip=batch.watermark_skip,
            state=state if STATE_FEATURES.intersection(config.features) else None,
            **settings,
        )
        return self.sampler.sample(rows, own)
