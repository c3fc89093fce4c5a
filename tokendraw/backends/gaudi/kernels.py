"""What the portable pipeline needs of Gaudi: searches with no sort, and hashes that cannot wrap."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...interface.noise import Purpose
from ...interface.rows import RowSettings
from ...interface.watermark import Watermark
from ..portable.chunk import Chunk
from ..portable.filters import keep_min_p
from ..portable.kernels import Output
from ..portable.watermark import own_uniforms
from . import noise, stages
from .prf import philox_uniforms
from .runtime import Runtime


class GaudiKernels:
    """The `Kernels` of the one chunk that has these `settings`."""

    def __init__(
        self, runtime: Runtime, ranges: Tensor, vocab_size: int, settings: RowSettings
    ) -> None:
        self._runtime, self._ranges, self._vocab_size = runtime, ranges, vocab_size
        self._keys = runtime.run(stages.keys_by_purpose, settings)

    def run(self, step: Callable[..., Output], *args: Any) -> Output:
        return self._runtime.run(step, *args)

    def truncate(self, logits: Tensor, chunk: Chunk) -> Tensor:
        if "min_p" in chunk.needs.steps:
            logits = self.run(keep_min_p, logits, chunk.settings)
        if "top_k" in chunk.needs.steps:
            logits = self.run(stages.top_k, logits, chunk.settings, self._ranges)
        if "top_p" in chunk.needs.steps:
            logits = self.run(stages.top_p, logits, chunk.settings, self._ranges)
        return logits

    def keep_typical_p(self, logits: Tensor, settings: RowSettings, reals: Tensor) -> Tensor:
        return self.run(stages.typical_p, logits, settings, reals, self._ranges)

    def noise(self, chunk: Chunk, purpose: Purpose) -> Tensor:
        return self.run(noise.token_noise, self._keys[int(purpose)], self._vocab_size)

    def coin(self, chunk: Chunk, purpose: Purpose) -> Tensor:
        return self.run(noise.coin, self._keys[int(purpose)])

    def uniforms(self, watermark: Watermark, keys: Tensor, contexts: Tensor) -> Tensor:
        if watermark.prf is None:
            return self.run(philox_uniforms, keys, contexts, self._vocab_size)
        # A user's function need not be one that Dynamo can trace.
        return own_uniforms(watermark, keys, contexts, self._vocab_size)

    def exponentials(self, uniforms: Tensor) -> Tensor:
        return self.run(noise.minus_log, uniforms)

    def pick(self, scores: Tensor, chunk: Chunk) -> Tensor:
        return self.run(stages.pick, scores)
