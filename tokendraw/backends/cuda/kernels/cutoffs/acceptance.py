"""Decides whether top-k and top-p keep one token, without ever finding their exact cut-off.

It stays if fewer than k tokens are ahead of it, and if their mass is under top_p times the mass of
the first k. That last mass is only bracketed, and pivots narrow the bracket just as far as this
token demands.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.constants import INF, LARGEST, NO_ID, ROUTE, SMALLEST_NORMAL, TOP_P_MARGIN
from ..base.order import Cut, from_top
from ..base.primitives import false, total
from ..base.softmax import Scale, weight
from ..rows.row import Row, is_open, note
from ..rows.settings import Settings
from ..rows.tiles import is_paired
from ..summaries.dense import can_weigh_densely, weigh_densely
from ..summaries.reduce import weigh_window

# This many temperatures under the peak, even 2^20 tokens add no mass: 2^20 * e^-31 is under 2^-24.
_WEIGHTLESS = tl.constexpr(31.0)
_ROOM = tl.constexpr(1e-4)  # a test on the summaries must hold however a float sum is rounded
_DENSE_SHARE = tl.constexpr(3)  # past one group in this many, reading them all is quicker
_MOST_PIVOTS = tl.constexpr(28)  # the winner, the threshold, and 26 bisections: 31 / 2^26 < 2^-21


class Bracket(NamedTuple):
    """The mass of the tokens that pass min-p and top-k is from `least` to `most`."""

    least: tl.tensor
    most: tl.tensor


class Pivot(NamedTuple):
    """The count and the mass of the tokens ahead of a cut at `logit`."""

    logit: tl.tensor
    tokens: tl.tensor
    mass: tl.tensor


@triton.jit
def top_p_share(top_p: tl.tensor) -> tl.tensor:
    return tl.where(top_p < 1, top_p * TOP_P_MARGIN, INF)


@triton.jit
def first_bracket(
    settings: Settings,
    maxima: tl.tensor,
    masses: tl.tensor,
    scale: Scale,
    threshold: tl.tensor,
    vocab: tl.tensor,
) -> Bracket:
    """What the summaries alone say. For top-p with no other filter, that is the exact mass."""
    most = total(tl.where(maxima >= threshold, masses, 0.0))
    least = most
    if (threshold > -LARGEST) | (settings.top_k < vocab) | (scale.temperature < SMALLEST_NORMAL):
        share = settings.top_k.to(tl.float32) / tl.sum((maxima >= threshold).to(tl.int32))
        least = total(tl.where(maxima >= threshold, weight(maxima, scale), 0.0)) * tl.minimum(
            share, 1.0
        )
    return Bracket(least, most)


@triton.jit
def is_in_nucleus(
    settings: Settings, maxima: tl.tensor, masses: tl.tensor, scale: Scale, winner: Cut
) -> tl.tensor:
    """Whether the summaries show that top-p alone keeps the winner. False proves nothing.

    The mass ahead of it is at most that of the groups that reach its logit, less its own.
    """
    share = top_p_share(settings.top_p) - _ROOM
    excess = masses * weight(maxima, scale) * tl.where(maxima >= winner.logit, 1 - share, -share)
    return (tl.sum(excess, 0) < weight(winner.logit, scale)) & (
        scale.temperature >= SMALLEST_NORMAL
    )


@triton.jit
def is_plainly_kept(
    row: Row,
    settings: Settings,
    maxima: tl.tensor,
    masses: tl.tensor,
    scale: Scale,
    bracket: Bracket,
    winner: Cut,
) -> tl.tensor:
    """As `is_in_nucleus`, for any top-k and min-p, given a bracket."""
    k, own = settings.top_k, weight(winner.logit, scale)
    most_ahead = total(tl.where(maxima >= winner.logit, masses, 0.0)) - own
    # Each token ahead weighs at least as much as the winner, which bounds their number.
    ranked = (k == row.vocab) | (most_ahead * 1.0001 < (k - 0.5) * own)
    return ranked & (most_ahead < (top_p_share(settings.top_p) - _ROOM) * bracket.least)


@triton.jit
def accept_winner(
    row: Row,
    settings: Settings,
    maxima: tl.tensor,
    scale: Scale,
    threshold: tl.tensor,
    bracket: Bracket,
    winner: Cut,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, Bracket]:
    """Whether the winner is kept, and the bracket as narrowed on the way."""
    k, share, kept = settings.top_k, top_p_share(settings.top_p), false()
    least_ahead = total(tl.where(maxima > winner.logit, weight(maxima, scale), 0.0))
    undecided = least_ahead < share * bracket.most
    DENSE: tl.constexpr = is_paired(row.logits.dtype.element_ty, SPEC) and not SPEC.edited
    if (
        DENSE
        and is_open(ROUTE.DENSE, SPEC)
        and undecided & (k == row.vocab) & (bracket.least == bracket.most)
    ):
        reaching = tl.sum((maxima >= winner.logit).to(tl.int32), 0)
        if (reaching * _DENSE_SHARE > row.groups) & can_weigh_densely(scale):
            note(row, ROUTE.DENSE, SPEC)
            ahead = weigh_densely(row, scale, winner, SPEC) / bracket.most
            kept, undecided = ahead < share, tl.abs(ahead - share) <= _ROOM
    if undecided:
        note(row, ROUTE.PIVOTS, SPEC)
        kept, bracket = _accept_by_pivots(row, scale, k, share, threshold, bracket, winner, SPEC)
    return kept, bracket


@triton.jit
def _accept_by_pivots(
    row: Row,
    scale: Scale,
    k: tl.tensor,
    share: tl.tensor,
    threshold: tl.tensor,
    bracket: Bracket,
    winner: Cut,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, Bracket]:
    """Measure at the winner, then at the threshold, then by bisection around the k-th logit."""
    zero = tl.zeros((), tl.float32)
    above = Pivot(scale.peak, tl.zeros((), tl.int32), zero)  # the nearest with under k tokens
    below = Pivot(threshold, tl.zeros((), tl.int32), zero)  # the nearest with k or more
    cut, ahead = winner, above
    pivots = 0
    undecided, kept = True, False
    while undecided:
        tokens, mass, _ = weigh_window(row, scale, from_top(cut), SPEC)
        pivot = Pivot(cut.logit, tokens, mass)
        if pivots == 0:
            ahead = pivot
        if tokens < k:
            above = pivot
        else:
            below = pivot
        bracket = _narrow(bracket, above, below, scale, k)
        if (pivots == 1) & (tokens <= k):  # the threshold: top-k cuts nothing more
            bracket = Bracket(mass, mass)
        pivots += 1

        kept = (ahead.tokens == 0) | ((ahead.tokens < k) & (ahead.mass < share * bracket.least))
        dropped = (ahead.tokens >= k) | (ahead.mass >= share * bracket.most)
        undecided = (kept == 0) & (dropped == 0) & (pivots < _MOST_PIVOTS)
        low = tl.maximum(below.logit, scale.peak - scale.temperature * _WEIGHTLESS)
        middle = 0.5 * low + 0.5 * above.logit
        middle = tl.where(middle > low, middle, above.logit)
        cut = Cut(tl.where(pivots == 1, threshold, middle), tl.full((), NO_ID, tl.int32))
    return kept, bracket


@triton.jit
def _narrow(bracket: Bracket, above: Pivot, below: Pivot, scale: Scale, k: tl.tensor) -> Bracket:
    """The mass of the first n tokens is concave in n: above its chords, under its tangents."""
    missing = (k - above.tokens).to(tl.float32)
    least = tl.maximum(bracket.least, above.mass)
    most = tl.minimum(bracket.most, above.mass + missing * weight(above.logit, scale))
    if below.tokens > 0:
        slope = (below.mass - above.mass) / (below.tokens - above.tokens)
        surplus = (below.tokens - k) * weight(below.logit, scale)
        least = tl.maximum(least, above.mass + missing * slope)
        most = tl.minimum(most, below.mass / TOP_P_MARGIN - surplus)  # room for cancellation
    return Bracket(least, most)
