"""A token's Gumbel-max score, `level - log2 E`, under the seed's noise or the watermark's."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.constants import GROUP, INF, LOG2E, NO_ID
from ..base.primitives import log2, pack, unpack
from ..base.softmax import Scale
from .noise import Keys, token_noise
from .watermark import WatermarkKeys, group_words, log_watermark_noise, token_words


class Noise(NamedTuple):
    keys: Keys
    watermark: WatermarkKeys


@triton.jit
def score(
    x: tl.tensor,
    levels: tl.tensor,
    place: tl.tensor,
    scale: Scale,
    noise: Noise,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Of logits [groups, 64] with their groups as `place`, or of a list with its ids."""
    if SPEC.watermark and noise.watermark.active:
        words = (
            group_words(noise.watermark, place)
            if len(x.shape) == 2
            else token_words(noise.watermark, place)
        )
        precise = _precise_levels(x, levels, scale) if SPEC.float64 else levels
        scores = precise - log_watermark_noise(words, SPEC)
    else:
        if len(x.shape) == 2:
            plain = token_noise(noise.keys, place[:, None], tl.arange(0, GROUP)[None, :])
        else:
            plain = token_noise(noise.keys, place >> 6, place & (GROUP - 1))
        scores = (levels - log2(plain)).to(tl.float64 if SPEC.float64 else tl.float32)
    return scores


@triton.jit
def _precise_levels(x: tl.tensor, levels: tl.tensor, scale: Scale) -> tl.tensor:
    factor = tl.full((), LOG2E, tl.float64) / scale.temperature.to(tl.float64)
    precise = (x.to(tl.float64) - scale.peak.to(tl.float64)) * factor
    return tl.where(levels == -INF, -INF, tl.where(x == scale.peak, 0.0, precise))


@triton.jit
def best_of(scores: tl.tensor, token: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest of a list of scores, and the lowest id that has it."""
    if SPEC.float64:
        best = tl.max(scores, 0)
        winner = tl.min(tl.where(scores == best, token, NO_ID), 0)
    else:
        best, winner = unpack(tl.max(pack(scores, token), 0))
    return best, winner
