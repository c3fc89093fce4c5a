"""The pipeline's kernels for a device whose int64 has 64 bits and wraps."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...interface import noise, prf
from ...interface.noise import Purpose
from ...interface.rows import RowSettings
from ...interface.watermark import Watermark
from .chunk import Chunk
from .extra_filters import keep_typical_p
from .kernels import Output
from .radix import radix_search
from .watermark import own_uniforms, uniforms_of

if TYPE_CHECKING:
    from .sampler import PortableSampler


def counters(settings: RowSettings) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What a draw's keys follow from, in the order in which `noise_keys` takes it."""
    return settings.seed_low, settings.seed_high, settings.step, settings.sample_index


class TorchKernels:
    """Goes through the sampler's public stages, which a subclass may have replaced."""

    def __init__(self, sampler: PortableSampler) -> None:
        self._sampler, self._vocab_size = sampler, sampler.config.vocab_size

    def run(self, step: Callable[..., Output], *args: Any) -> Output:
        return step(*args)

    def truncate(self, logits: Tensor, chunk: Chunk) -> Tensor:
        return self._sampler.truncate(logits, chunk)

    def keep_typical_p(self, logits: Tensor, settings: RowSettings, reals: Tensor) -> Tensor:
        return keep_typical_p(logits, settings, reals, radix_search)

    def noise(self, chunk: Chunk, purpose: Purpose) -> Tensor:
        if purpose == Purpose.DRAW:
            return self._sampler.noise(chunk)
        keys = noise.noise_keys(*counters(chunk.settings), purpose)
        return noise.token_noise(keys, self._vocab_size, torch.float32)

    def coin(self, chunk: Chunk, purpose: Purpose) -> Tensor:
        return noise.coin(*counters(chunk.settings), purpose)

    def uniforms(self, watermark: Watermark, keys: Tensor, contexts: Tensor) -> Tensor:
        if watermark.prf is not None:
            return own_uniforms(watermark, keys, contexts, self._vocab_size)
        s0, s1, s2, s3 = prf.context_state(keys, contexts)
        fours = torch.arange(-(-self._vocab_size // 4), device=keys.device)
        key = keys[:, :1] ^ s3, keys[:, 1:] ^ prf.TOKEN_DOMAIN
        words = torch.stack(noise.philox((fours, s0, s1, s2), key), 2).flatten(1)
        return uniforms_of(words[:, : self._vocab_size] >> 8)

    def exponentials(self, uniforms: Tensor) -> Tensor:
        return -uniforms.log()

    def pick(self, scores: Tensor, chunk: Chunk) -> Tensor:
        return self._sampler.pick(scores, chunk)
