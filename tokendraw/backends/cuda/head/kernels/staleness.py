"""Finds a stale copy: by a few weights of every token, and by all weights of a few, in turn."""

import triton
import triton.language as tl

from .....interface import quantised
from .arguments import Copy, Findings, Weights

_WITNESSES, SWEEP = tl.constexpr(quantised.WITNESSES), tl.constexpr(quantised.SWEEP)
_CHUNK = tl.constexpr(4096)


@triton.jit
def load_witnesses(
    first: tl.tensor, weights: Weights, copy: Copy, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As they are, and as they were."""
    token = first + tl.arange(0, SPEC.block_tokens)[:, None]
    nearby = tl.arange(0, _WITNESSES)[None, :]
    if SPEC.width // _WITNESSES * _WITNESSES == SPEC.width:  # so that they load as one vector
        column = token % (SPEC.width // _WITNESSES) * _WITNESSES + nearby
    else:
        column = (token * _WITNESSES + nearby) % SPEC.width
    place = weights.weight + token.to(tl.int64) * SPEC.weight_stride + column
    now = tl.load(place, token < SPEC.vocab, 0.0)
    return now, tl.load(copy.witnesses + token * _WITNESSES + nearby, token < SPEC.vocab, 0.0)


@triton.jit
def check_witnesses(now: tl.tensor, then: tl.tensor, copy: Copy, findings: Findings) -> None:
    changed = tl.max((_bits(now) != _bits(then)).to(tl.int32), 1)
    _report(changed * 0, changed != 0, copy, findings)


@triton.jit
def compare_checksum(
    first: tl.tensor,
    turn: tl.tensor,
    weights: Weights,
    copy: Copy,
    findings: Findings,
    SPEC: tl.constexpr,
) -> None:
    """Of the token whose turn it is, if this program has one."""
    token = first + (turn - first & SWEEP - 1)
    if token < tl.minimum(first + SPEC.block_tokens, SPEC.vocab):
        row = weights.weight + token.to(tl.int64) * SPEC.weight_stride
        rest = tl.load(copy.checksums + token)
        for start in range(0, SPEC.width, _CHUNK):
            column = start + tl.arange(0, min(_CHUNK, SPEC.block_width))
            bits = _bits(tl.load(row + column, column < SPEC.width, 0.0))
            rest -= tl.sum(bits.to(tl.int32) * (2 * column + 1), 0)
        _report(0, rest != 0, copy, findings)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32 if x.dtype == tl.float32 else tl.int16, bitcast=True)


@triton.jit
def _report(zero: tl.tensor, changed: tl.tensor, copy: Copy, findings: Findings) -> None:
    tl.store(findings.dense + 3 + zero, 1, changed)
    tl.store(copy.stale + zero, 1, changed)
