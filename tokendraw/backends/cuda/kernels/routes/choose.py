"""From a row's summaries to its token, by the cheapest route that its plan allows."""

import triton
import triton.language as tl

from ..base.arguments import DraftLogits, OptionalInputs
from ..base.constants import GROUP, LARGEST, NO_ID, ROUTE, SMALLEST_NORMAL
from ..base.order import Cut, Window, from_top
from ..base.primitives import f32, false, i32, noinline
from ..base.softmax import Scale, make_scale, weight
from ..cutoffs.acceptance import (
    Bracket,
    accept_winner,
    first_bracket,
    is_in_nucleus,
    is_plainly_kept,
    top_p_share,
)
from ..cutoffs.support import Support, summed
from ..rows.row import Row, is_open, load_maxima, load_summaries, logits_of, note
from ..rows.scores import Noise
from ..summaries.reduce import weigh_window
from ..summaries.scan import Job
from ..summaries.thresholds import top_k_threshold
from .race import BoundTerms, race, race_noinline
from .rejection import Proposal, no_proposal, verify_draft
from .shortlist import Scales, draw_from_nucleus, draw_from_shortlist, make_scales


@triton.jit
def draw_token(
    index: tl.tensor,
    row: Row,
    job: Job,
    maxima: tl.tensor,
    masses: tl.tensor,
    noise: Noise,
    terms: BoundTerms,
    peak: tl.tensor,
    threshold: tl.tensor,
    support: Support,
    has_draft: tl.tensor,
    optional: OptionalInputs,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Top-k and top-p by rejection: take the Gumbel-max without them, and test that one token.

    If they drop it, they drop all behind it, so it is the pivot: draw again among those ahead. The
    noise stays the same, so the token accepted is the Gumbel-max of the support. Each round halves
    the mass on average, and the first token is always accepted.
    """
    settings, plan, scales = job.settings, job.plan, make_scales(job, peak, threshold)
    if SPEC.min_p_first:
        threshold = scales.min_p_logit
    if SPEC.top_p_first:
        mass = f32(-1)  # that top-p takes its share of, in a row where top-k follows it
        if plan.top_k_or_p & (settings.top_k < row.vocab) & (settings.top_p < 1):
            mass = _mass_from(row, job, maxima, scales.filters, threshold, SPEC)
    if plan.top_k_or_p & (settings.top_k < row.vocab):
        threshold = top_k_threshold(maxima, peak, settings.top_k, threshold)
    window = from_top(Cut(tl.maximum(threshold, scales.min_p_logit), i32(NO_ID)))

    token, scale, proposal = i32(-1), scales.draw, no_proposal(scales.draw)
    winner = Cut(f32(0), i32(-1))  # of a race, and yet to be accepted
    if plan.shortlisted:
        if SPEC.top_p_first:
            token = draw_from_shortlist(row, settings, maxima, scales, threshold, mass, noise, SPEC)
        else:
            token = draw_from_shortlist(row, settings, maxima, scales, threshold, None, noise, SPEC)
    elif SPEC.inline_race:
        token = race(row, terms, scale, noise, window, proposal, draft_logits, SPEC)
        if plan.top_k_or_p:
            winner = Cut(logits_of(row, token, SPEC), token)
            kept = is_in_nucleus(settings, terms.maxima, masses, scales.filters, winner)
            kept &= (settings.top_k == row.vocab) & (threshold == -LARGEST)
            token = _if_kept(row, token, kept, SPEC)
    elif SPEC.exact_draws and plan.exact:
        window, scale = support.window, make_scale(support.first.logit, settings.temperature)
        if settings.temperature == 0:
            token = support.first.token
        elif SPEC.rejection and has_draft:
            token, proposal = verify_draft(
                index, row, job, window, scale, support.mass, optional, draft_logits, SPEC
            )

    bracket = Bracket(f32(0), f32(-1))  # not known yet
    if SPEC.top_p_first:
        bracket = Bracket(tl.maximum(mass, 0.0), mass)
    while token < 0:
        if winner.token >= 0:
            token, bracket = _accept_or_redraw(
                row, job, scales, threshold, bracket, winner, noise, SPEC
            )
            window = Window(window.start, winner)
        if token < 0:
            token = race_noinline(row, job, scale, noise, window, proposal, draft_logits, SPEC)
            proposal = Proposal(
                false(), proposal.draft, proposal.offset, proposal.scale, proposal.ratio
            )
            if plan.top_k_or_p:
                winner, token = Cut(logits_of(row, token, SPEC), token), i32(-1)
    return token


@triton.jit
def _if_kept(row: Row, token: tl.tensor, kept: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The token if the summaries have shown that it is `kept`, or else -1."""
    kept &= is_open(ROUTE.SUMMARIES, SPEC)
    if SPEC.traced and kept:
        note(row, ROUTE.SUMMARIES, SPEC)
    return tl.where(kept, token, -1)


@triton.jit
def _mass_from(
    row: Row, job: Job, maxima: tl.tensor, scale: Scale, threshold: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """The mass of the tokens that reach `threshold`. The scan has that of a whole row."""
    if (threshold == -LARGEST) & (scale.temperature >= SMALLEST_NORMAL):
        mass = summed(maxima, load_summaries(job.scratch.masses, row, True, 0.0, SPEC), scale)
    else:
        mass = weigh_window(row, scale, from_top(Cut(threshold, i32(NO_ID))), SPEC)[1]
    return mass


@noinline
def _accept_or_redraw(
    row: Row,
    job: Job,
    scales: Scales,
    threshold: tl.tensor,
    bracket: Bracket,
    winner: Cut,
    noise: Noise,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, Bracket]:
    """Three tests, the cheapest first. Returns the token, or -1 to race those ahead of `winner`."""
    tl.debug_barrier()
    settings, scale, maxima, token = job.settings, scales.filters, load_maxima(row, SPEC), i32(-1)
    # A shortlist that overflowed has no masses from the scan, but no group weighs more than 64.
    masses = load_summaries(job.scratch.masses, row, job.plan.weighed, GROUP, SPEC)
    masses *= weight(maxima, scale)
    untried = (bracket.most >= 0) | (settings.top_k < row.vocab) | (threshold > -LARGEST)
    if bracket.most < 0:
        bracket = first_bracket(settings, maxima, masses, scale, threshold, row.vocab)
    if not SPEC.inline_race or untried:
        kept = is_plainly_kept(row, settings, maxima, masses, scale, bracket, winner)
        token = _if_kept(row, winner.token, kept, SPEC)
    known = (settings.top_k == row.vocab) & (bracket.least == bracket.most)
    if is_open(ROUTE.NUCLEUS, SPEC) and (token < 0) & known:
        token = draw_from_nucleus(row, settings, maxima, scales, winner, bracket.most, noise, SPEC)
    if token < 0:
        if SPEC.top_p_first and (settings.top_k < row.vocab) & (settings.top_p < 1):
            note(row, ROUTE.PIVOTS, SPEC)
            tokens, ahead, _ = weigh_window(row, scale, from_top(winner), SPEC)
            kept = (tokens < settings.top_k) & (ahead < top_p_share(settings.top_p) * bracket.most)
            kept |= tokens == 0
        else:
            kept, bracket = accept_winner(
                row, settings, maxima, scale, threshold, bracket, winner, SPEC
            )
        token = tl.where(kept, winner.token, -1)
    tl.debug_barrier()
    return token, bracket
