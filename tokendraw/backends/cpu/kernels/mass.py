"""Weights, `exp((logit - peak) / T)`, and their sums.

A mass is a sum of weights in fixed point. Integer sums are exact, so any two routes to the mass
of a prefix agree, whatever order they take.
"""

import math
from typing import NamedTuple

import numpy as np

from ....interface.limits import GROUP
from ..simd.lanes import Lanes, convert, full, load, multiply_add, total, view, where
from ..simd.native import compiled, inlined
from ..simd.predicates import count, true_lanes
from .records import Row
from .row import Cutoff, kept_ties, live_groups, open_group

PEAK_MASS = 2.0**42  # so that 2^20 weights fit an int64

# Adding one of these leaves a rounded value in the low bits of the sum.
_ROUND_TO_INTEGER = 1.5 * 2**23  # float32
_ROUND_TO_MASS = 2.0**52 / PEAK_MASS  # float64
_ZERO_MASS_BITS = int(np.float64(_ROUND_TO_MASS).view(np.int64))

_LOG2_E = math.log2(math.e)
_EXP2_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(7))
_LEAST_EXPONENT = -64.0  # a weight this small has no mass and wins no draw


class Softmax(NamedTuple):
    """log2 of a weight is `(logit * prescale - shift) * scale`, each step within float32."""

    peak: np.float32
    temperature: float
    prescale: np.float32
    shift: np.float32
    scale: np.float32


@compiled
def softmax_at(peak: np.float32, temperature: float) -> Softmax:
    prescale = 1.0
    if temperature > 2.0**64:  # logit - peak may overflow, and still matter
        prescale = 2.0**-32
    elif temperature < 2.0**-64 and abs(peak) < 1:  # 1 / T may overflow
        prescale = 2.0**64
    # The cap binds only where the peak's nearest neighbour has no weight either way.
    scale = min(_LOG2_E / (temperature * prescale), 2.0**100)
    shift = np.float32(peak * prescale)
    return Softmax(peak, temperature, np.float32(prescale), shift, np.float32(scale))


@inlined
def level(softmax: Softmax, logit: np.float32) -> float:
    """The log of one weight, in float64."""
    if logit == softmax.peak:
        return 0.0
    return (np.float64(logit) - np.float64(softmax.peak)) / softmax.temperature


@inlined
def exponents(softmax: Softmax, logits: Lanes) -> Lanes:
    """log2 of the weights."""
    exponent = multiply_add(logits, softmax.prescale, -softmax.shift) * softmax.scale
    exponent = where(exponent < 0, exponent, 0)  # inf - inf, at an infinite peak, becomes 0
    return where(exponent > _LEAST_EXPONENT, exponent, _LEAST_EXPONENT)


@inlined
def weights(softmax: Softmax, logits: Lanes) -> Lanes:
    exponent = exponents(softmax, logits)
    rounded = exponent + _ROUND_TO_INTEGER
    fraction = exponent - (rounded - _ROUND_TO_INTEGER)
    power = multiply_add(fraction, _EXP2_SERIES[6], _EXP2_SERIES[5])
    power = multiply_add(fraction, power, _EXP2_SERIES[4])
    power = multiply_add(fraction, power, _EXP2_SERIES[3])
    power = multiply_add(fraction, power, _EXP2_SERIES[2])
    power = multiply_add(fraction, power, _EXP2_SERIES[1])
    power = multiply_add(fraction, power, _EXP2_SERIES[0])
    return view(view(power, np.int32) + (view(rounded, np.int32) << 23), np.float32)


@inlined
def lanes_mass(softmax: Softmax, logits: Lanes, mask: Lanes) -> int:
    wide = convert(where(mask, weights(softmax, logits), 0), np.float64)
    return total(view(wide + _ROUND_TO_MASS, np.int64) - _ZERO_MASS_BITS)


@compiled
def token_mass(softmax: Softmax, logit: np.float32) -> int:
    logits = full(logit, np.float32)
    return lanes_mass(softmax, logits, logits == logit) // GROUP


@compiled
def kept_mass(row: Row, softmax: Softmax, cutoff: Cutoff) -> int:
    mass, ties = 0, 0
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(live_groups(row, cutoff, block)):
            group = block + offset
            logits = open_group(row, group)
            ties += count(kept_ties(cutoff, logits, group))
            if row.maxima[group] > cutoff.logit:
                mass += lanes_mass(softmax, logits, logits > cutoff.logit)
    return mass + ties * token_mass(softmax, cutoff.logit)


@compiled
def maxima_mass(row: Row, softmax: Softmax, cutoff: Cutoff) -> int:
    """A lower bound on `kept_mass` that opens no group."""
    mass = 0
    for block in range(0, row.groups, GROUP):
        maxima = load(row.maxima, block)
        mass += lanes_mass(softmax, maxima, maxima > cutoff.logit)
    return mass
