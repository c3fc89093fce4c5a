"""Every logit from the real weights, if some row could not be decided or the copy is stale."""

import triton
import triton.language as tl

from ...kernels.base.primitives import widen
from .arguments import Bounds, Findings, States, Weights
from .backoff import is_dense
from .common import (
    INTERPRETED,
    as_logits,
    finish,
    let_next_start,
    row_start,
    wait_for_last,
    with_bias,
)


@triton.jit
def dense_kernel(
    weights: Weights, states: States, bounds: Bounds, findings: Findings, SPEC: tl.constexpr
) -> None:
    let_next_start(SPEC)
    if not is_dense(findings, 1):  # or else the kernels since `quantise` write no logit
        wait_for_last(SPEC)
    row, column = tl.arange(0, SPEC.block_rows)[None, :], tl.arange(0, SPEC.block_depth)
    live, stop = row < bounds.rows, tl.where(is_dense(findings, 4), SPEC.vocab, 0)
    hidden = states.padded + row * SPEC.depth + column[:, None]
    step = tl.num_programs(0) * SPEC.block_tokens
    for first in range(tl.program_id(0) * SPEC.block_tokens, stop, step):
        token = first + tl.arange(0, SPEC.block_tokens)[:, None]
        weight = weights.weight + token.to(tl.int64) * SPEC.weight_stride + column[None, :]
        sums = tl.zeros((token.shape[0], row.shape[1]), tl.float32)
        for start in range(0, SPEC.depth, SPEC.block_depth):
            inside = (token < SPEC.vocab) & (start + column[None, :] < SPEC.width)
            left, right = tl.load(weight + start, inside, 0.0), tl.load(hidden + start, live, 0.0)
            if INTERPRETED:
                left, right = widen(left), widen(right)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        place = as_logits(bounds.upper, SPEC) + row_start(row, bounds) + token
        logits = finish(with_bias(sums, token, weights, SPEC), 0, place.dtype.element_ty, SPEC)
        tl.store(place, logits, live & (token < SPEC.vocab))
    wait_for_last(SPEC)
