"""Keeps left padding, which depends on a prompt's neighbours, from changing its tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

Processor = Callable[[Tensor, Tensor], Tensor]

_READ_THE_HISTORY = (
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)


def real_positions(
    mask: Tensor | None, embeds: Tensor | None, width: int, config: Any
) -> np.ndarray:
    """bool [rows, positions], True at the prompts' real tokens; or one row for all."""
    if mask is not None:
        return (mask != 0).cpu().numpy()
    # transformers drops a mask of all ones. It may have been longer than the ids, given a cache.
    length = getattr(config, "_mask_length", None) or (width if embeds is None else embeds.shape[1])
    return np.ones((1, length), np.bool_)


def without_padding(
    processors: Sequence[Processor], callers: Sequence[Processor], mask: Tensor | None, width: int
) -> list[Processor]:
    """`processors`, with transformers' own readers of the history shown the real tokens only."""
    if mask is None or width == 0:
        return list(processors)
    padding = (mask[:, -width:] != 0).int().argmax(1)
    groups = {int(count): torch.where(padding == count)[0] for count in padding.unique()}
    return [
        _ByPadding(processor, groups)
        if any(groups) and type(processor) in _READ_THE_HISTORY and processor not in callers
        else processor
        for processor in processors
    ]


class _ByPadding:
    """Calls a processor once for each group of equally padded rows."""

    def __init__(self, processor: Any, groups: dict[int, Tensor]) -> None:
        if isinstance(processor, RepetitionPenaltyLogitsProcessor):
            # Some releases give it the padding of the whole batch, which fits no group.
            processor = RepetitionPenaltyLogitsProcessor(processor.penalty)
        self._processor, self._groups = processor, groups

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        edited = torch.empty_like(scores)
        for count, rows in self._groups.items():
            edited[rows] = self._processor(input_ids[rows, count:], scores[rows])
        return edited
