"""Keeps left padding, which depends on a prompt's neighbours, from changing its tokens."""

from collections.abc import Callable, Sequence
from typing import Any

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


def prompt_lengths(
    mask: Tensor | None, embeds: Tensor | None, width: int, config: Any
) -> int | list[int]:
    """The count of real tokens in each row's prompt, or one count for all."""
    if mask is not None:
        return (mask != 0).sum(1).tolist()
    # transformers drops a mask of all ones. It may have been longer than the ids, given a cache.
    return getattr(config, "_mask_length", None) or (width if embeds is None else embeds.shape[1])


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
