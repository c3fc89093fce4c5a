"""The classical rule of speculative sampling, as scores whose winner is the row's token."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.drafts import Drafts
from ...interface.rows import RowSettings
from .distribution import probabilities
from .scores import SMALLEST_NORMAL, at_unit_temperature, certain, ids_of, levels, settle


class Proposals(NamedTuple):
    """For each row, the draft that follows it."""

    logits: Tensor  # float32 [rows, vocab_size], that it was drawn from
    tokens: Tensor  # int64 [rows, 1], in range or not
    judged: Tensor  # bool [rows, 1]; False in a request's last row, which has no draft


def locate_drafts(drafts: Drafts, rows: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's two indices into the draft's logits, and the other fields of `Proposals`."""
    assert drafts.counts is not None
    requests, width = drafts.tokens.shape
    owners, depths = drafts.owners[rows].clamp(0, requests - 1), drafts.depths[rows]
    columns = depths.clamp(0, width - 1)
    tokens = drafts.tokens.index_select(0, owners).gather(1, columns[:, None])
    return owners, columns, tokens, (depths < drafts.counts.index_select(0, owners))[:, None]


def reject_drafts(
    scores: Tensor,
    logits: Tensor,
    settings: RowSettings,
    proposals: Proposals,
    toss: Tensor,
    noise: Tensor,
) -> Tensor:
    """`scores`, changed in the judged rows. `logits` are the target's, after the filters."""
    target_levels = levels(logits, settings)
    drafted, faulty = settle(proposals.logits)
    target = probabilities(target_levels)
    proposal = probabilities(levels(drafted, at_unit_temperature(settings)))
    draft = proposals.tokens.clamp(0, logits.shape[1] - 1)
    chance = proposal.gather(1, draft)
    # A draft that its own logits could not have given says nothing about the target.
    usable = (draft == proposals.tokens) & (chance >= SMALLEST_NORMAL) & ~faulty
    accepted = usable & (toss * chance < target.gather(1, draft))

    lacking = (target - proposal).clamp(min=0).masked_fill(ids_of(logits) == draft, 0)
    lacks = usable & (lacking > 0).any(1, keepdim=True)
    residual = lacking.log().masked_fill(lacking == 0, -math.inf)
    redrawn = torch.where(lacks, residual, target_levels) - noise.log()
    verdicts = torch.where(accepted, certain(logits, draft), redrawn)
    return torch.where(proposals.judged, verdicts, scores)
