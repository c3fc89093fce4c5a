"""Each row's history with the latest token first, and the repeats in it.

A token's age is its index there: how many tokens have come after it.
"""

import torch
from torch import Tensor

from ...interface.limits import MAX_MATCH
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from ...interface.state import PLACEHOLDER, Integer, Uses
from .scores import ids_of

NO_TOKEN = PLACEHOLDER  # unlike the -1s that fill up a stored sequence


def uses(integers: Tensor, what: Uses) -> Tensor:
    """bool [rows, 1]."""
    return integers[:, Integer.USES, None] & int(what) != 0


def latest_first(stored: Tensor, settings: RowSettings, options: RowOptions, width: int) -> Tensor:
    """int32 [rows, width + MAX_MATCH]: drafts, output and prompt by age, and then `NO_TOKEN`."""
    assert options.integers is not None
    kept = uses(options.integers, Uses.HISTORY) & ~(settings.padding | settings.invalid)
    ages = torch.arange(width + MAX_MATCH, dtype=torch.int32, device=stored.device)
    positions = settings.step.masked_fill(~kept, 0) - 1 - ages
    committed = stored[:, :width].index_select(0, options.slots)
    tokens = committed.gather(1, positions.clamp(min=0).long())
    if options.drafts is not None and options.depths is not None:
        depths = options.depths - 1 - ages
        tokens = torch.where(depths < 0, tokens, options.drafts.int().gather(1, depths.clamp(0)))
    return tokens.masked_fill(positions < 0, NO_TOKEN)


def repeat_lengths(history: Tensor, most: int) -> Tensor:
    """int32 [rows, width]: how far, up to `most`, what precedes each token ends as the history."""
    width = history.shape[1] - MAX_MATCH
    ending = history[:, :most, None].clamp(min=-1).unbind(1)  # so that NO_TOKEN matches nothing
    lengths = torch.full_like(history[:, :width], most)
    for length in reversed(range(most)):
        differs = history[:, 1 + length : 1 + length + width] != ending[length]
        lengths = lengths.masked_fill(differs, length)
    return lengths


def lowest_index(flags: Tensor) -> Tensor:
    """int32 [rows, 1]: where each row is first True, or else its width."""
    return ids_of(flags).expand_as(flags).masked_fill(~flags, flags.shape[1]).amin(1, keepdim=True)
