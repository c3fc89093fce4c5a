"""One call of `score` or `score_hidden`, after its checks, in what a torch operator can take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..interface.scoring import Summary


class Inputs(NamedTuple):
    """The call's tensors. There is a row for each of the flattened tokens."""

    source: Tensor  # logits [..., columns], or hidden states [rows, width]
    head: Tensor | None
    bias: Tensor | None
    wanted: Tensor  # int64 [rows, 1 + named]: the token, and then the named ids
    temperatures: Tensor
    spans: Tensor | None  # of `MaskLists`, on the host: each list's start, size and highest id
    ids: Tensor | None  # of either kind of masks, flat, and ascending within a row
    counts: Tensor | None  # of `SamplingMasks`
    packed: Tensor | None


class Options(NamedTuple):
    vocab_size: int
    scale: float
    cap: float | None
    rank: bool
    top: int
    backend: str | None
    group: str | None  # the name of the process group over which the head is sharded
    first_id: int  # that of this rank's first row of the head
    shard_size: int  # the most ids that any rank holds


class Found(NamedTuple):
    """What the forward pass finds, and the backward pass needs."""

    summary: Tensor
    picks: Tensor  # int64 [rows, picks]: the wanted ids, and then the top ones
    picked: Tensor  # their logits
    scored: Tensor  # bool [rows], on the host; False only for padding
    kept_logits: Tensor  # of the narrow rows' ids, in turn


def blank(inputs: Inputs, options: Options) -> Found:
    source, (rows, wanted) = inputs.source, inputs.wanted.shape
    wide, picks = torch.promote_types(source.dtype, torch.float32), wanted + options.top
    pairs = 0 if inputs.head is None or inputs.ids is None else inputs.ids.shape[0]
    return Found(
        summary=source.new_empty(rows, len(Summary), dtype=wide),
        picks=source.new_empty(rows, picks, dtype=torch.int64),
        picked=source.new_empty(rows, picks, dtype=wide),
        scored=torch.empty(rows, dtype=torch.bool, device="cpu"),
        kept_logits=source.new_empty(pairs),
    )


class Slopes(NamedTuple):
    """Each row's `terms` and `upstream`, for `ScoreOperations.differentiate`."""

    terms: Tensor
    shares: Tensor
