"""A row's history: the committed tokens, and then the drafts before the row."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import DRAFTS, OptionalInputs, State
from ..base.constants import NO_TOKEN, USES
from .settings import Settings


class History(NamedTuple):
    stored: tl.tensor
    drafts: tl.tensor
    committed: tl.tensor
    length: tl.tensor
    vocab: tl.tensor


@triton.jit
def draft_place(index: tl.tensor, optional: OptionalInputs) -> tuple[tl.tensor, tl.tensor]:
    """The row's request and its depth, both in range."""
    given = (optional.given & DRAFTS) != 0
    owner = tl.maximum(
        tl.minimum(tl.load(optional.owners + index, given, 0), optional.requests - 1), 0
    )
    depth = tl.maximum(tl.minimum(tl.load(optional.depths + index, given, 0), optional.width), 0)
    return owner, depth.to(tl.int32)


@triton.jit
def load_history(
    index: tl.tensor,
    settings: Settings,
    vocab: tl.tensor,
    state: State,
    optional: OptionalInputs,
    SPEC: tl.constexpr,
) -> History:
    length = tl.where((settings.uses & USES.HISTORY) != 0, settings.step, 0)
    drafts, committed = optional.drafts, length
    if SPEC.speculation:
        owner, depth = draft_place(index, optional)
        drafts, committed = drafts + owner * optional.width, tl.maximum(length - depth, 0)
    stored = state.history + settings.slot * (state.max_history + 1)
    return History(stored, drafts, committed, length, vocab)


@triton.jit
def token_at(history: History, position: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """NO_TOKEN outside the history, and at a prompt's placeholder."""
    token = tl.load(
        history.stored + position, (position >= 0) & (position < history.committed), NO_TOKEN
    )
    if SPEC.speculation:
        tentative = (position >= history.committed) & (position < history.length)
        draft = tl.load(history.drafts + (position - history.committed), tentative, 0)
        draft = tl.maximum(tl.minimum(draft, history.vocab - 1), 0).to(tl.int32)
        token = tl.where(tentative, draft, token)
    return token
