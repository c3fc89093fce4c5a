"""The `Sampler` for Gaudi: `portable` in static shapes, with hashes that cannot overflow."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.errors import BackendError
from ...interface.noise import Purpose
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult
from ..portable import Chunk, PortableSampler
from . import noise
from .prf import philox_uniforms
from .runtime import Output, runtime_for
from .startup import check_known_answers, holds_int64
from .warmup import Rehearsal


class GaudiSampler(PortableSampler):
    """Raises `BackendError` for a float64 watermark, or if the device gets the noise wrong."""

    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        if config.watermark and config.watermark.float64:
            raise BackendError("Gaudi has no float64; give the Watermark float64=False")
        self._runtime = runtime_for(device)
        check_known_answers(self._runtime, device)
        self._holds_int64 = holds_int64(self._runtime, device)
        super().__init__(device, config, static_shapes=True)
        self.end_graph()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device, self.config)  # a runtime belongs to its process

    def warmup(self) -> WarmupReport:
        """Run every stage at every bucket, with a table's `batch` and `commit` around them."""
        start = time.perf_counter()
        variants = Rehearsal(self).run(int64_seeds=self._holds_int64)
        return WarmupReport(variants=variants, seconds=time.perf_counter() - start)

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        self._check_seeds(batch)
        return super().sample(logits, batch, out=out)

    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        self._check_seeds(batch)
        out = super().verify(logits, batch, draft_logits=draft_logits, out=out)
        self.end_graph()
        return out

    def run_graph(self, step: Callable[..., Output], *args: Any) -> Output:
        return self._runtime.run(step, *args)

    def end_graph(self) -> None:
        self._runtime.end_graph()

    def noise_for(self, purpose: Purpose, chunk: Chunk) -> Tensor:
        return self.run_graph(noise.token_noise, self._keys(purpose, chunk), self.config.vocab_size)

    def coin_for(self, purpose: Purpose, chunk: Chunk) -> Tensor:
        return self.run_graph(noise.coin, self._keys(purpose, chunk))

    def watermark_uniforms(self, keys: Tensor, contexts: Tensor) -> Tensor:
        return self.run_graph(philox_uniforms, keys, contexts, self.config.vocab_size)

    def watermark_exponentials(self, uniforms: Tensor) -> Tensor:
        return self.run_graph(noise.minus_log, uniforms)

    def _keys(self, purpose: Purpose, chunk: Chunk) -> Tensor:
        if "keys" not in chunk.memo:
            chunk.memo["keys"] = self.run_graph(noise.keys_by_purpose, chunk.settings)
        return chunk.memo["keys"][int(purpose)]

    def _check_seeds(self, batch: Batch) -> None:
        if not self._holds_int64 and isinstance(batch, Batch) and batch.seed.ndim == 1:
            raise ValueError(
                "seed is an int64 tensor, which this device cuts to 32 bits; give a Batch int32 "
                "[slots, 2] (low half, high half), or give tokendraw.sample a list"
            )
