"""The `Sampler` for Gaudi: a fixed sequence of graphs for each bucket of rows."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import OPTIONAL_SETTINGS, Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig, dtype_name
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ..portable.filters import keep_min_p
from ..portable.scores import screen
from . import stages
from .bisection import float_ranges
from .noise import noise_keys, token_noise
from .runtime import buckets, runtime_for
from .staging import Staging
from .startup import check_known_answers, holds_int64


class GaudiSampler:
    """Reads nothing back from the device, and so runs each filter that the batch has a tensor for.

    Raises `BackendError` if the device gets the noise's known answers wrong.
    """

    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._runtime = runtime_for(device)
        check_known_answers(self._runtime, device)
        self._holds_int64 = holds_int64(self._runtime, device)
        self._staging = Staging(device, config)
        with torch.inference_mode(False):
            self._ranges = float_ranges(device)
        self._runtime.end_graph()

    def warmup(self) -> WarmupReport:
        """Run every stage at every bucket, and copy in the logits of every dtype."""
        start, config, variants = time.perf_counter(), self.config, []
        largest = min(config.max_rows, self._staging.capacity)
        for size in buckets(largest):
            batch = self._blank_batch(min(size, largest))
            shape = (len(batch.slots), config.vocab_size)
            for dtype in config.dtypes:
                logits = torch.zeros(shape, dtype=dtype, device=self.device)
                if dtype == torch.float32:
                    self.sample(logits, batch)
                else:
                    self._load_rows(logits, batch, slice(None))
                variants.append(f"rows={size} {dtype_name(dtype)}")
        if self._holds_int64:
            seed = torch.full((config.max_requests,), 0, dtype=torch.int64, device=self.device)
            self._load_settings(replace(batch, seed=seed))
        return WarmupReport(variants=tuple(variants), seconds=time.perf_counter() - start)

    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        if batch.seed.ndim == 1 and not self._holds_int64:
            raise ValueError(
                "seed is an int64 tensor, which this device cuts to 32 bits; give a Batch int32 "
                "[slots, 2] (low half, high half), or give tokendraw.sample a list"
            )
        self._load_settings(batch)
        for start in range(0, len(logits), self._staging.capacity):
            rows = slice(start, min(start + self._staging.capacity, len(logits)))
            tokens, status = self._draw(*self._load_rows(logits, batch, rows), batch)
            out.tokens[rows].copy_(tokens[: rows.stop - start])
            out.status[rows].copy_(status[: rows.stop - start, 0])
        self._runtime.end_graph()
        return out

    def _load_settings(self, batch: Batch) -> None:
        self._runtime.end_graph()
        self._staging.load_settings(batch)

    def _load_rows(
        self, logits: Tensor, batch: Batch, rows: slice
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        self._runtime.end_graph()
        real = logits[rows, : self.config.vocab_size]
        staged = self._staging.load_rows(real, batch.slots[rows], batch.steps[rows])
        self._runtime.end_graph()
        return staged

    def _draw(
        self, logits: Tensor, fields: tuple[Tensor, ...], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        run, vocab_size = self._runtime.run, self.config.vocab_size
        rows = run(stages.look_up, fields, vocab_size)
        logits, status = run(screen, logits, rows)
        if batch.min_p is not None:
            logits = run(keep_min_p, logits, rows)
        if batch.top_k is not None:
            logits = run(stages.top_k, logits, rows, self._ranges)
        if batch.top_p is not None:
            logits = run(stages.top_p, logits, rows, self._ranges)
        keys = run(noise_keys, rows.seed_low, rows.seed_high, rows.step, rows.sample_index)
        return run(stages.draw, logits, run(token_noise, keys, vocab_size), rows), status

    def _blank_batch(self, rows: int) -> Batch:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.full(shape, 0, dtype=dtype, device=self.device)

        slots = self.config.max_requests
        settings: dict[str, Any] = {name: zeros(t, slots) for name, t in OPTIONAL_SETTINGS.items()}
        return Batch(
            slots=zeros(torch.int64, rows),
            steps=zeros(torch.int64, rows),
            seed=zeros(torch.int32, slots, 2),
            **settings,
        )
