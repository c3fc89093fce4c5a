"""What the pipeline gives for a chunk, and how that gets into a `SampleResult`."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.logprobs import Logprobs
from ...interface.masks import write_masks
from ...interface.result import SampleResult, writing_to
from ...interface.rows import RowSettings
from .logprobs import Report
from .scores import is_drawn


class Masks(NamedTuple):
    counts: Tensor
    token_ids: Tensor
    packed: Tensor  # int8: some devices can hold uint8, and yet compute nothing in it


class Outcome(NamedTuple):
    """It may have more rows than its chunk. `logprobs` is also None if no row asked for any."""

    tokens: Tensor
    status: Tensor
    logprobs: Report | None
    masks: Masks | None


def report_masks(logits: Tensor, status: Tensor, settings: RowSettings, width: int) -> Masks:
    rows, vocab_size = logits.shape
    counts, token_ids, packed = (
        torch.empty(rows, *shape, dtype=torch.int32, device=logits.device)
        for shape in ((), (min(width, vocab_size),), (-(-vocab_size // 8),))
    )
    write_masks((logits > -math.inf) & is_drawn(status, settings), counts, token_ids, packed)
    return Masks(counts, token_ids, ((packed ^ 0x80) - 0x80).to(torch.int8))


def write_outcome(outcome: Outcome, out: SampleResult, rows: slice) -> None:
    pairs = [(out.tokens, outcome.tokens), (out.status, outcome.status[:, 0])]
    if out.masks is not None and outcome.masks is not None:
        targets = out.masks.counts, out.masks.token_ids, out.masks.packed.view(torch.int8)
        pairs += zip(targets, outcome.masks, strict=True)
    if outcome.logprobs is not None:
        fields = zip(Report._fields, outcome.logprobs, strict=True)
        pairs += [(getattr(out.logprobs, name), part) for name, part in fields if part is not None]
    # torch 2.10 cannot trace `writing_to`, which a compiled call does not need.
    with nullcontext() if torch.compiler.is_compiling() else writing_to(out):
        if out.logprobs is not None and outcome.logprobs is None:
            _blank(out.logprobs, rows)
        for target, part in pairs:
            target[rows].copy_(part[: rows.stop - rows.start])


def _blank(out: Logprobs, rows: slice) -> None:
    out.chosen[rows], out.rank[rows], out.top_ids[rows] = math.nan, 0, -1
    out.top[rows], out.named[rows] = -math.inf, -math.inf
    if out.entropy is not None:
        out.entropy[rows] = math.nan
