"""The watermark's noise, `philox4x32-10-v1`, given the state that the prepare kernel left."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import FeatureScratch
from .columns import FACT
from .noise import minus_log
from .primitives import GROUP, LOG2E, log2, whole

LARGEST_BONUS = tl.constexpr(24.01)  # -log2 of the least E that 24 bits can give


class Mark(NamedTuple):
    active: tl.tensor
    c1: tl.tensor  # the last three counter words and the key, for every token of the row
    c2: tl.tensor
    c3: tl.tensor
    k0: tl.tensor
    k1: tl.tensor


@triton.jit
def load_mark(index: tl.tensor, scratch: FeatureScratch, SPEC: tl.constexpr) -> Mark:
    zero = whole(0)
    mark = Mark(zero != 0, zero, zero, zero, zero, zero)
    if SPEC.watermark:
        facts = scratch.facts + index * FACT.COUNT
        words = facts + FACT.MARK
        mark = Mark(
            tl.load(facts + FACT.MARKED) != 0,
            tl.load(words),
            tl.load(words + 1),
            tl.load(words + 2),
            tl.load(words + 3),
            tl.load(words + 4),
        )
    return mark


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
def group_words(mark: Mark, group: tl.tensor) -> tl.tensor:
    """The word of each token of these groups, [groups, 64]. One call serves four tokens."""
    quad = group[:, None] * (GROUP // 4) + tl.arange(0, GROUP // 4)[None, :]
    w0, w1, w2, w3 = philox(quad, mark.c1, mark.c2, mark.c3, mark.k0, mark.k1)
    return tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (group.shape[0], GROUP))


@triton.jit
def token_words(mark: Mark, token: tl.tensor) -> tl.tensor:
    w0, w1, w2, w3 = philox(token >> 2, mark.c1, mark.c2, mark.c3, mark.k0, mark.k1)
    low = (token & 2) == 0
    return tl.where((token & 1) == 0, tl.where(low, w0, w2), tl.where(low, w1, w3))


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    above = ((word >> 8) + 1).to(tl.float32) * 2.0**-24
    return (above.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


@triton.jit
def least_marked_noise(word: tl.tensor) -> tl.tensor:
    """A cheap bound under E: -log u is at least 1 - u."""
    return tl.maximum((word ^ 0xFFFFFF00) >> 8, 1).to(tl.float32) * 2.0**-24


@triton.jit
def log_marked_noise(word: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """log2 E, in float64 if the watermark asks for that."""
    u = _uniform(word)
    if SPEC.float64:
        logarithm = tl.log(-tl.log(u.to(tl.float64))) * tl.full((), LOG2E, tl.float64)
    else:
        logarithm = log2(minus_log(1.0 - u, u))
    return logarithm
