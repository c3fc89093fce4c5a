"""Assistants and prompt lookup: transformers proposes the drafts, and `verify` judges them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import SampleResult
from ...interface.limits import MAX_DRAFTS
from .draw import Draw, Plan


class DraftedDraw(Draw):
    """The loop shows its processors one position at a time, each a row of one tensor of scores.

    At the last position we verify them all, and leave in each row only its token. The loop's own
    comparison of argmax and draft then keeps exactly what `verify` accepted.
    """

    def __init__(self, plan: Plan, *, keeps: bool, streams: bool) -> None:
        super().__init__(replace(plan, verifies=True), keeps=keeps, streams=streams)
        self._accepted = self._drafts = torch.empty(1, 0)  # the loop's ids, and the drafts after
        self._places: list[Tensor] = []  # the loop's rows
        self._scores: list[Tensor] = []  # the same after the other processors

    def propose(self, get_candidates: Callable[..., Any], ids: Tensor, **kwargs: Any) -> Any:
        """Stands around the drafter's `get_candidates`."""
        self._accepted, self._places, self._scores = ids, [], []
        candidates, logits = get_candidates(ids, **kwargs)
        candidates = candidates[:, : ids.shape[1] + MAX_DRAFTS]
        self._drafts = candidates[:, ids.shape[1] :].to(ids.device).contiguous()
        return candidates, None if logits is None else logits[:, :MAX_DRAFTS]

    def draft(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """An assistant's last processor. With the target's noise, more of its drafts are kept."""
        drafts = input_ids[:, self._accepted.shape[1] :].to(self._accepted.device).contiguous()
        if drafts.shape[1] >= MAX_DRAFTS:
            return scores
        moved = scores.to(drafts.device)
        drawn = self._requests_for(self._accepted, moved).ahead(moved, drafts).tokens
        drawn = drawn.to(scores.device)[:, None]
        # It trades places with the highest, which leaves the assistant's confidence as it was.
        highest, place = scores.max(1, keepdim=True)
        return scores.scatter(1, place, scores.gather(1, drawn)).scatter_(1, drawn, highest)

    def note_place(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """The loop's first processor."""
        self._places.append(scores)
        return scores

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._drafts.shape[1]:
            return super().__call__(input_ids, scores)
        self._scores.append(scores)
        if len(self._scores) <= self._drafts.shape[1]:
            return scores
        if len({place.untyped_storage().data_ptr() for place in self._places}) != 1:
            raise ValueError("tokendraw cannot verify drafts in this release of transformers")
        scores = torch.cat(self._scores)
        result = self._requests_for(self._accepted, scores[:1]).verify(scores, self._drafts)
        for row, place in enumerate(self._places):
            self._hold(self._accepted.shape[1] + row, _row_of(result.rows, row), scores[row, None])
            place.fill_(-math.inf).scatter_(1, result.tokens[:, row, None].clamp(min=0), 0)
        return self._places[-1]


def _row_of(record: Any, row: int) -> Any:
    """Of a `SampleResult`, or of its logprobs or masks."""
    parts = {
        name: value[row : row + 1]
        for name, value in vars(record).items()
        if isinstance(value, Tensor)
    }
    if isinstance(record, SampleResult):
        reports = {"logprobs": record.logprobs, "masks": record.masks}
        parts |= {name: _row_of(part, row) for name, part in reports.items() if part is not None}
    return replace(record, **parts)
