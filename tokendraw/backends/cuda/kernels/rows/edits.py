"""Bias, penalties and bans, applied to logits as they load. Each rounds as the reference's does."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import FeatureBuffers, OptionalInputs, State
from ..base.constants import COUNT_MASK, GROUP, INF, INTEGER, PREPARED, REAL, USES
from ..base.prefetch import prefetch_lines
from ..base.primitives import i32
from .history import History, load_history, token_at
from .settings import Settings

SPARSE = tl.constexpr(USES.PENALTIES | USES.BIAS | USES.DRY)
_IN_PROMPT = tl.constexpr(2**30)  # added to a token's count


class Edits(NamedTuple):
    """Where one row finds its edits."""

    state: State
    buffers: FeatureBuffers
    history: History
    slot: tl.tensor
    index: tl.tensor
    groups: tl.tensor
    uses: tl.tensor
    has_bans: tl.tensor
    forced: tl.tensor


@triton.jit
def load_edits(
    index: tl.tensor,
    settings: Settings,
    vocab: tl.tensor,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    SPEC: tl.constexpr,
) -> Edits:
    has_bans, forced = i32(0), i32(-1)
    if SPEC.bans:
        has_bans = tl.load(buffers.prepared + index * PREPARED.COUNT + PREPARED.BANS)
        forced = tl.load(buffers.prepared + index * PREPARED.COUNT + PREPARED.FORCED)
    history = load_history(index, settings, vocab, state, optional, SPEC)
    groups = tl.cdiv(vocab, GROUP)
    return Edits(
        state, buffers, history, settings.slot, index, groups, settings.uses, has_bans, forced
    )


@triton.jit
def _flagged(flags: tl.tensor, edits: Edits, group: tl.tensor, use: tl.constexpr) -> tl.tensor:
    return (
        tl.load(flags + group, group < tl.where((edits.uses & use) != 0, edits.groups, 0), 0) != 0
    )


@triton.jit
def touched_groups(edits: Edits, group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Which of these groups have a bias, a penalty or a DRY penalty somewhere."""
    state, by_slot = edits.state, edits.slot * edits.groups
    touched = group < 0
    if SPEC.bias:
        touched |= _biased(edits, group)
    if SPEC.dry:
        touched |= _flagged(
            edits.buffers.dry_flags + edits.index * edits.groups, edits, group, USES.DRY
        )
    if SPEC.penalties:
        touched |= _flagged(state.counted + by_slot, edits, group, USES.PENALTIES)
        if SPEC.speculation:
            for position in range(edits.history.committed, edits.history.length):
                touched |= group == token_at(edits.history, i32(0) + position, SPEC) >> 6
    return touched


@triton.jit
def _biased(edits: Edits, group: tl.tensor) -> tl.tensor:
    return _flagged(edits.state.biased + edits.slot * edits.groups, edits, group, USES.BIAS)


@triton.jit
def prefetch_edits(edits: Edits, group: tl.tensor, SPEC: tl.constexpr) -> None:
    state, by_slot = edits.state, edits.slot * edits.groups
    if SPEC.penalties:
        prefetch_lines(state.counts + (by_slot + group) * GROUP, group < edits.groups, SPEC)
    if SPEC.bias:
        bias, biased = (state.bias + (by_slot + group) * GROUP, _biased(edits, group))
        prefetch_lines(bias, biased, SPEC)
        prefetch_lines(bias + GROUP // 2, biased, SPEC)


@triton.jit
def with_uses(edits: Edits, uses: tl.tensor) -> Edits:
    return Edits(
        edits.state,
        edits.buffers,
        edits.history,
        edits.slot,
        edits.index,
        edits.groups,
        uses,
        edits.has_bans,
        edits.forced,
    )


@triton.jit
def fetch_counts(edits: Edits, group: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Here and below, `token` is either all the ids of each group or a list with one of each."""
    end = tl.where((edits.uses & USES.PENALTIES) != 0, edits.groups, 0)
    counts = edits.state.counts + edits.slot * edits.groups * GROUP
    return tl.load(counts + token, _by_token(group < end, token), 0)


@triton.jit
def _by_token(by_group: tl.tensor, token: tl.tensor) -> tl.tensor:
    return by_group[:, None] if len(token.shape) == 2 else by_group


@triton.jit
def _where_flagged(
    amounts: tl.tensor, flagged: tl.tensor, edits: Edits, group: tl.tensor, token: tl.tensor
) -> tl.tensor:
    if len(token.shape) == 2:
        found = tl.load(amounts + token, flagged[:, None], 0.0)
    else:  # few enough to load without waiting for the flags
        found = tl.where(flagged, tl.load(amounts + token, group < edits.groups, 0.0), 0.0)
    return found


@triton.jit
def apply_sparse_edits(
    edits: Edits,
    group: tl.tensor,
    token: tl.tensor,
    x: tl.tensor,
    counts: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    if SPEC.penalties:
        reals = edits.state.reals + edits.slot * REAL.COUNT
        shrink, grow = tl.load(reals + REAL.INVERSE_REPETITION), tl.load(reals + REAL.REPETITION)
        frequency, presence = tl.load(reals + REAL.FREQUENCY), tl.load(reals + REAL.PRESENCE)
    if SPEC.bias and (edits.uses & USES.BIAS) != 0:
        bias = edits.state.bias + edits.slot * edits.groups * GROUP
        added = _where_flagged(bias, _biased(edits, group), edits, group, token)
        x = tl.where(added == -INF, -INF, x + added)  # a ban holds for +inf and NaN too
    if SPEC.penalties and (edits.uses & USES.PENALTIES) != 0:
        seen = _corrected(edits, token, counts, SPEC)
        count = (seen & (_IN_PROMPT - 1)).to(tl.float32)
        x = tl.where(seen != 0, x * tl.where(x > 0, shrink, grow), x)
        x -= frequency * count
        x = tl.where(count > 0, x - presence, x)
    if SPEC.dry and (edits.uses & USES.DRY) != 0:
        by_row = edits.index * edits.groups
        dry_flags = _flagged(edits.buffers.dry_flags + by_row, edits, group, USES.DRY)
        x -= _where_flagged(
            edits.buffers.dry_amounts + by_row * GROUP, dry_flags, edits, group, token
        )
    return x


@triton.jit
def _corrected(edits: Edits, token: tl.tensor, counts: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Stored counts with their spills, and as they will be once the row's drafts are committed."""
    state, history = edits.state, edits.history
    integers = state.integers + edits.slot * INTEGER.COUNT
    seen = counts.to(tl.int32) & (_IN_PROMPT | COUNT_MASK)  # the sign extends into the flag
    spills = state.spills + edits.slot * state.max_spills * 2
    for spill in range(tl.load(integers + INTEGER.SPILLS)):
        seen += tl.where(token == tl.load(spills + 2 * spill), tl.load(spills + 2 * spill + 1), 0)
    if SPEC.speculation:
        for position in range(history.committed, history.length):
            place = i32(0) + position
            leaving = place - tl.load(integers + INTEGER.PENALTY_WINDOW)
            in_prompt = (leaving >= 0) & (leaving < tl.load(integers + INTEGER.PROMPT_LENGTH))
            last_in_prompt = state.last_in_prompt + edits.slot * (state.max_history + 1)
            forgotten = tl.load(last_in_prompt + leaving, in_prompt, 0).to(tl.int32) * _IN_PROMPT
            seen += (token == token_at(history, place, SPEC)).to(tl.int32)
            left = token == token_at(history, leaving, SPEC)
            seen -= tl.where(left, tl.where(in_prompt, forgotten, 1), 0)
    return seen


@triton.jit
def apply_bans(edits: Edits, group: tl.tensor, token: tl.tensor, x: tl.tensor) -> tl.tensor:
    if edits.has_bans != 0:
        word = tl.load(
            edits.buffers.bans + edits.index * edits.groups + group, group < edits.groups, 0
        )
        if len(token.shape) == 2:
            octets = (word[:, None] >> (tl.arange(0, 8) * 8)[None, :]).to(tl.int32)
            bits = tl.reshape(octets[:, :, None] & (1 << tl.arange(0, 8))[None, None, :], x.shape)
        else:
            bits = (word >> (token & (GROUP - 1))) & 1
        x = tl.where(bits != 0, -INF, x)
    if edits.forced >= 0:
        x = tl.where(token == edits.forced, 0.0, -INF)
    return x
