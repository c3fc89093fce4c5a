"""The softmax's numerator, in base 2 and relative to the row's highest logit."""

from typing import NamedTuple

import triton
import triton.language as tl

from .constants import INF, LARGEST, LN2, LOG2E, SMALLEST_NORMAL
from .primitives import opaque, rounded_up


class Scale(NamedTuple):
    """How logits become levels: `(x - peak) * unit * factor`, where that product is log2(e) / T."""

    peak: tl.tensor
    temperature: tl.tensor
    unit: tl.tensor
    factor: tl.tensor


@triton.jit
def level_factors(temperature: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split log2(e) / T into a power of two for the logits and a scale for their differences.

    Halving keeps a difference from overflowing. Magnifying keeps a subnormal T's scale finite;
    under a peak too large for that the scale is capped, which can only overstate a mass.
    """
    magnify = (temperature < SMALLEST_NORMAL) & (tl.abs(peak) < 2.0**64)
    unit = tl.where(temperature > 1.0, 0.5, tl.where(magnify, 2.0**32, 1.0))
    return unit, tl.minimum(LOG2E / (temperature * unit), LARGEST)


@triton.jit
def make_scale(peak: tl.tensor, temperature: tl.tensor) -> Scale:
    unit, factor = level_factors(temperature, peak)
    return Scale(peak, temperature, unit, factor)


@triton.jit
def level(x: tl.tensor, scale: Scale) -> tl.tensor:
    """log2(e) * (x - peak) / T, and at most 0. So the peak's is 0 even when it is +inf."""
    offset = opaque(-tl.minimum(scale.peak, LARGEST) * scale.unit)
    return tl.minimum(tl.fma(x, scale.unit, offset) * scale.factor, 0.0)


@triton.jit
def weight(x: tl.tensor, scale: Scale) -> tl.tensor:
    """exp((x - peak) / T): a token's probability over the peak's."""
    return tl.exp2(level(x, scale))


@triton.jit
def least_possible(peak: tl.tensor) -> tl.tensor:
    """The lowest logit that can be drawn: beside +inf, no finite one can."""
    return tl.where(peak == INF, INF, -LARGEST)


@triton.jit
def least_logit(peak: tl.tensor, temperature: tl.tensor, least_level: tl.tensor) -> tl.tensor:
    """The lowest float32 logit with at least this level."""
    drop = temperature.to(tl.float64) * (least_level * LN2).to(tl.float64)
    return rounded_up(peak.to(tl.float64) + drop)
