"""Finds a stale copy, by comparing a few of every token's weights with what they were."""

import triton
import triton.language as tl

from .....interface import quantised
from .arguments import Copy, Findings, Weights

WITNESSED = tl.constexpr(1024)  # tokens a program, from the last program backwards
_WITNESSES = tl.constexpr(quantised.WITNESSES)


@triton.jit
def prefetch_witnesses(weights: Weights, SPEC: tl.constexpr) -> None:
    """Each costs an access to memory. `prefetch_lines` would make two."""
    token = _first_token() + tl.arange(0, WITNESSED)
    if SPEC.hopper and _first_token() < SPEC.vocab:
        place = _locate(tl.minimum(token, SPEC.vocab - 1), 0, weights, SPEC)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
            "=r,l",
            [place.to(tl.int64)],
            tl.int32,
            False,
            1,
        )


@triton.jit
def check_witnesses(weights: Weights, copy: Copy, findings: Findings, SPEC: tl.constexpr) -> None:
    BITS: tl.constexpr = tl.int32 if weights.weight.dtype.element_ty == tl.float32 else tl.int16
    if _first_token() < SPEC.vocab:
        token = _first_token() + tl.arange(0, WITNESSED)[:, None]
        nearby = tl.arange(0, _WITNESSES)[None, :]
        now = tl.load(_locate(token, nearby, weights, SPEC), token < SPEC.vocab, 0.0)
        then = tl.load(copy.witnesses + token * _WITNESSES + nearby, token < SPEC.vocab, 0.0)
        changed = now.to(BITS, bitcast=True) != then.to(BITS, bitcast=True)
        if tl.max(changed.to(tl.int32)) != 0:
            tl.store(findings.dense + 1, 1)
            tl.store(copy.stale, 1)


@triton.jit
def _first_token() -> tl.tensor:
    return (tl.num_programs(0) - 1 - tl.program_id(0)) * WITNESSED


@triton.jit
def _locate(token: tl.tensor, nearby: tl.tensor, weights: Weights, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.width // _WITNESSES * _WITNESSES == SPEC.width:  # so that they load as one vector
        column = token % (SPEC.width // _WITNESSES) * _WITNESSES + nearby
    else:
        column = (token * _WITNESSES + nearby) % SPEC.width
    return weights.weight + token.to(tl.int64) * SPEC.weight_stride + column
