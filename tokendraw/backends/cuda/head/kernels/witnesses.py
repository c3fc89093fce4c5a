"""Finds a stale copy, by comparing a few of every token's weights with what they were."""

import triton
import triton.language as tl

from .....interface import quantised
from .arguments import Copy, Findings, Weights

_WITNESSES = tl.constexpr(quantised.WITNESSES)


@triton.jit
def differ(token: tl.tensor, weights: Weights, copy: Copy, SPEC: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = tl.int32 if weights.weight.dtype.element_ty == tl.float32 else tl.int16
    token, nearby = token[:, None], tl.arange(0, _WITNESSES)[None, :]
    if SPEC.width // _WITNESSES * _WITNESSES == SPEC.width:  # so that they load as one vector
        column = token % (SPEC.width // _WITNESSES) * _WITNESSES + nearby
    else:
        column = (token * _WITNESSES + nearby) % SPEC.width
    place = weights.weight + token.to(tl.int64) * SPEC.weight_stride + column
    now = tl.load(place, token < SPEC.vocab, 0.0)
    then = tl.load(copy.witnesses + token * _WITNESSES + nearby, token < SPEC.vocab, 0.0)
    return now.to(BITS, bitcast=True) != then.to(BITS, bitcast=True)


@triton.jit
def report(changed: tl.tensor, copy: Copy, findings: Findings) -> None:
    if tl.max(changed.to(tl.int32)) != 0:
        tl.store(findings.dense + 1, 1)
        tl.store(copy.stale, 1)
