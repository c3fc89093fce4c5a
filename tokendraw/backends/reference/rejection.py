"""The classical rule of speculative sampling, for rows that have a draft to test."""

import torch
from torch import Tensor

from ...interface.noise import Purpose, coin
from ...interface.rows import RowSettings
from .contract import levels_of, noise, race


def reject_drafts(
    levels: Tensor, draft_logits: Tensor, drafts: Tensor, rows: RowSettings
) -> Tensor:
    """The draft [rows, 1] where it is accepted, and otherwise a draw from what the target lacks.

    A draft that its own logits could not have given says nothing: the draw is then the target's,
    as it is where rounding leaves nothing lacking.
    """
    vocab_size = levels.shape[1]
    target = levels.softmax(1)
    proposal = levels_of(draft_logits.double(), 1.0).softmax(1)
    inside = drafts.clamp(0, vocab_size - 1)
    chance = proposal.gather(1, inside).float()
    usable = (
        (drafts == inside) & (chance >= 2.0**-126) & (draft_logits.gather(1, inside) > -torch.inf)
    )
    toss = coin(rows.seed_low, rows.seed_high, rows.step, rows.sample_index, Purpose.ACCEPT_DRAFT)
    accepted = usable & (toss * chance < target.gather(1, inside))

    lacking = (target - proposal).clamp(min=0).scatter(1, inside, 0)
    lacking = lacking.where(usable & (lacking > 0).any(1, keepdim=True), target)
    return inside.where(
        accepted, race(lacking.log(), noise(rows, vocab_size, Purpose.DRAW_AFTER_REJECTION))
    )
