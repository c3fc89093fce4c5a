"""The watermark's noise, `philox4x32-10-v1`, given the state that the prepare kernel left."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import FeatureBuffers
from ..base.constants import GROUP, LOG2E, PREPARED
from ..base.primitives import i32, log2
from .noise import minus_log

LARGEST_GUMBEL = tl.constexpr(24.01)  # -log2 of the least E that 24 bits can give


class WatermarkKeys(NamedTuple):
    active: tl.tensor
    c1: tl.tensor  # the last three counter words and the key, for every token of the row
    c2: tl.tensor
    c3: tl.tensor
    k0: tl.tensor
    k1: tl.tensor


@triton.jit
def load_watermark(index: tl.tensor, buffers: FeatureBuffers, SPEC: tl.constexpr) -> WatermarkKeys:
    zero = i32(0)
    watermark = WatermarkKeys(zero != 0, zero, zero, zero, zero, zero)
    if SPEC.watermark:
        prepared = buffers.prepared + index * PREPARED.COUNT
        words = prepared + PREPARED.WATERMARK_KEYS
        watermark = WatermarkKeys(
            tl.load(prepared + PREPARED.WATERMARKED) != 0,
            tl.load(words),
            tl.load(words + 1),
            tl.load(words + 2),
            tl.load(words + 3),
            tl.load(words + 4),
        )
    return watermark


@triton.jit
def philox(
    c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor, k0: tl.tensor, k1: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Philox4x32-10 on 32-bit integers of either sign. The others take the shape of `c0`."""
    key = (k1.to(tl.uint32).to(tl.uint64) << 32) | k0.to(tl.uint32).to(tl.uint64)
    zero = tl.zeros_like(c0)
    return tl.philox(
        key,
        c0.to(tl.uint32),
        (zero + c1).to(tl.uint32),
        (zero + c2).to(tl.uint32),
        (zero + c3).to(tl.uint32),
    )


@triton.jit
def group_words(watermark: WatermarkKeys, group: tl.tensor) -> tl.tensor:
    """The word of each token of these groups, [groups, 64]. One call serves four tokens."""
    quad = group[:, None] * (GROUP // 4) + tl.arange(0, GROUP // 4)[None, :]
    w0, w1, w2, w3 = philox(
        quad, watermark.c1, watermark.c2, watermark.c3, watermark.k0, watermark.k1
    )
    return tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (group.shape[0], GROUP))


@triton.jit
def token_words(watermark: WatermarkKeys, token: tl.tensor) -> tl.tensor:
    w0, w1, w2, w3 = philox(
        token >> 2, watermark.c1, watermark.c2, watermark.c3, watermark.k0, watermark.k1
    )
    low = (token & 2) == 0
    return tl.where((token & 1) == 0, tl.where(low, w0, w2), tl.where(low, w1, w3))


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    above = ((word >> 8) + 1).to(tl.float32) * 2.0**-24
    return (above.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


@triton.jit
def least_watermark_noise(word: tl.tensor) -> tl.tensor:
    """A cheap bound under E: -log u is at least 1 - u."""
    return tl.maximum((word ^ 0xFFFFFF00) >> 8, 1).to(tl.float32) * 2.0**-24


@triton.jit
def log_watermark_noise(word: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """log2 E, in float64 if the watermark asks for that."""
    u = _uniform(word)
    if SPEC.float64:
        logarithm = tl.log(-tl.log(u.to(tl.float64))) * tl.full((), LOG2E, tl.float64)
    else:
        logarithm = log2(minus_log(1.0 - u, u))
    return logarithm
