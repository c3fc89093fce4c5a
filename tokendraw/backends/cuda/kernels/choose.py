"""From a row's summaries to its token, by the cheapest route that its plan allows."""

import triton
import triton.language as tl

from .arguments import DraftLogits, Extras
from .floors import top_k_floor
from .judge import Bracket, first_bracket, is_in_nucleus, is_plainly_kept, judge
from .primitives import LARGEST, NO_ID, real, shared, whole
from .race import Field, race, race_apart
from .rejection import Proposal, judge_draft, no_proposal
from .row import (
    Cut,
    Row,
    Window,
    from_top,
    load_maxima,
    load_summaries,
    logits_of,
    make_scale,
    weight,
)
from .scan import Job
from .scores import Noise
from .shortlist import Scales, draw_from_nucleus, draw_from_shortlist, make_scales
from .support import Support


@triton.jit
def draw_token(
    index: tl.tensor,
    row: Row,
    job: Job,
    maxima: tl.tensor,
    masses: tl.tensor,
    noise: Noise,
    field: Field,
    peak: tl.tensor,
    floor: tl.tensor,
    support: Support,
    has_draft: tl.tensor,
    extras: Extras,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Race without top-k and top-p. While they turn the winner down, race those ahead of it.

    The noise stays the same, so the last winner is the support's own. The field shrinks each
    time, by half its mass on average, and the first token is always kept.
    """
    settings, plan, scales = job.settings, job.plan, make_scales(job, peak, floor)
    if SPEC.min_p_first:
        floor = scales.last_floor
    if plan.judged & (settings.top_k < row.vocab):
        floor = top_k_floor(maxima, peak, settings.top_k, floor)
    window = from_top(Cut(tl.maximum(floor, scales.last_floor), whole(NO_ID)))

    token, scale, proposal = whole(-1), scales.draw, no_proposal(scales.draw)
    winner = Cut(real(0), whole(-1))  # of a race, and yet to be judged
    if plan.shortlisted:
        token = draw_from_shortlist(row, settings, maxima, scales, floor, noise, SPEC)
    elif SPEC.lean:
        token = race(row, field, scale, noise, window, proposal, draft_logits, SPEC)
        if plan.judged:
            winner = Cut(logits_of(row, token, SPEC), token)
            kept = is_in_nucleus(settings, field.maxima, masses, scales.filters, winner)
            token = tl.where(kept & (settings.top_k == row.vocab) & (floor == -LARGEST), token, -1)
    elif (SPEC.filters or SPEC.rejection) and plan.exact:
        window, scale = support.window, make_scale(support.first.logit, settings.temperature)
        if settings.temperature == 0:
            token = support.first.token
        elif SPEC.rejection and has_draft:
            token, proposal = judge_draft(
                index, row, job, window, scale, support.mass, extras, draft_logits, SPEC
            )

    bracket = Bracket(real(0), real(-1))  # not known yet
    while token < 0:
        if winner.token >= 0:
            token, bracket = _settle(row, job, scales, floor, bracket, winner, noise, SPEC)
            window = Window(window.start, winner)
        if token < 0:
            token = race_apart(row, job, scale, noise, window, proposal, draft_logits, SPEC)
            proposal = Proposal(
                whole(0) != 0, proposal.draft, proposal.offset, proposal.scale, proposal.ratio
            )
            if plan.judged:
                winner, token = Cut(logits_of(row, token, SPEC), token), whole(-1)
    return token


@shared
def _settle(
    row: Row,
    job: Job,
    scales: Scales,
    floor: tl.tensor,
    bracket: Bracket,
    winner: Cut,
    noise: Noise,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, Bracket]:
    """The row's token, or -1 if only a race of those ahead of `winner` can tell."""
    tl.debug_barrier()
    settings, scale, maxima, token = job.settings, scales.filters, load_maxima(row, SPEC), whole(-1)
    masses = load_summaries(job.scratch.masses, row, True, 0.0, SPEC) * weight(maxima, scale)
    untried = (bracket.most >= 0) | (settings.top_k < row.vocab) | (floor > -LARGEST)
    if bracket.most < 0:
        bracket = first_bracket(settings, maxima, masses, scale, floor, row.vocab)
    if not SPEC.lean or untried:
        kept = is_plainly_kept(row, settings, maxima, masses, scale, bracket, winner)
        token = tl.where(kept, winner.token, -1)
    if (token < 0) & (settings.top_k == row.vocab) & (bracket.least == bracket.most):
        token = draw_from_nucleus(row, settings, maxima, scales, winner, bracket.most, noise, SPEC)
    if token < 0:
        kept, bracket = judge(row, settings, maxima, scale, floor, bracket, winner, SPEC)
        token = tl.where(kept, winner.token, -1)
    tl.debug_barrier()
    return token, bracket
