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
    spans: Tensor | None  # of `MaskLists`, on the host: the lists' starts and sizes
    extent: Tensor | None  # beside it: -1 if a token has no mask, the greatest size, the highest id
    offsets: Tensor | None  # of `MaskLists` too, on the device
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
    """What the forward pass finds, and the backward pass needs. It starts as `Reading` does."""

    summary: Tensor
    picks: Tensor  # the wanted ids, and then the top ones
    picked: Tensor
    scored: Tensor  # bool [rows], on the host; False only for padding
    kept_logits: Tensor  # of the narrow rows' ids, in turn


class Upstream(NamedTuple):
    to_logprobs: Tensor
    to_entropy: Tensor | None


def blank(inputs: Inputs, options: Options) -> list[Tensor]:
    """Unfilled, what the forward pass returns: logprobs, the entropy, and the fields of `Found`."""
    source, (rows, wanted) = inputs.source, inputs.wanted.shape
    wide, picks = torch.promote_types(source.dtype, torch.float32), wanted + options.top
    return [
        source.new_empty(rows, picks, dtype=wide),
        source.new_empty(rows, dtype=wide),
        source.new_empty(rows, len(Summary), dtype=wide),
        source.new_empty(rows, picks, dtype=torch.int64),
        source.new_empty(rows, picks, dtype=wide),
        torch.empty(rows, dtype=torch.bool, device="cpu"),
        blank_kept_logits(inputs),
    ]


def blank_kept_logits(inputs: Inputs) -> Tensor:
    """It has room for every id, as a compiler must know its size before it knows the masks."""
    listed = inputs.head is not None and inputs.ids is not None
    return inputs.source.new_empty(inputs.ids.shape if listed else 0)  # type: ignore[union-attr]
