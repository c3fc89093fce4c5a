"""From a row's summaries to its token, by the cheapest route that its plan allows."""

import triton
import triton.language as tl

from .arguments import DraftLogits, Extras
from .columns import PURPOSE
from .floors import min_p_floor, top_k_floor
from .judge import Bracket, first_bracket, judge
from .noise import noise_keys
from .primitives import GROUP, NO_ID, real, whole
from .race import race
from .rejection import Proposal, judge_draft, no_proposal
from .row import Cut, Row, Window, from_top, logit_of, make_scale, weight
from .scan import Job
from .scores import Noise
from .shortlist import draw_from_shortlist
from .support import Support


@triton.jit
def draw_token(
    index: tl.tensor,
    row: Row,
    job: Job,
    maxima: tl.tensor,
    masses: tl.tensor,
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
    settings, plan = job.settings, job.plan
    purpose = tl.where(has_draft, PURPOSE.DRAW_AFTER_REJECTION, PURPOSE.DRAW)
    noise = Noise(noise_keys(settings, purpose), job.mark)
    filter_scale, scale = (
        make_scale(peak, job.filters.temperature),
        make_scale(peak, settings.temperature),
    )
    last_floor = min_p_floor(job, peak, floor)
    if SPEC.min_p_first:
        floor = last_floor
    if plan.judged & (settings.top_k < row.vocab):
        floor = top_k_floor(maxima, peak, settings.top_k, floor)
    window = from_top(Cut(tl.maximum(floor, last_floor), whole(NO_ID)))

    token, proposal = whole(-1), no_proposal(scale)
    if plan.shortlisted:
        token = draw_from_shortlist(
            row, settings, maxima, filter_scale, scale, floor, last_floor, noise, SPEC
        )
    if (SPEC.filters or SPEC.rejection) and plan.exact:
        window, scale = support.window, make_scale(support.first.logit, settings.temperature)
        if settings.temperature == 0:
            token = support.first.token
        elif SPEC.rejection and has_draft:
            token, proposal = judge_draft(
                index, row, job, window, scale, support.mass, extras, draft_logits, SPEC
            )

    bracket = Bracket(real(0), real(0))
    if plan.judged & (token < 0):
        # A shortlist that overflowed has no masses, but no group weighs more than 64 maxima.
        masses = tl.where(plan.shortlisted, GROUP, masses) * weight(maxima, filter_scale)
        bracket = first_bracket(settings, maxima, masses, filter_scale, floor, row.vocab)
    while token < 0:
        token = race(row, job, maxima, scale, noise, window, proposal, draft_logits, SPEC)
        proposal = Proposal(
            whole(0) != 0, proposal.draft, proposal.offset, proposal.scale, proposal.ratio
        )
        if plan.judged:
            winner = Cut(logit_of(row, token, SPEC), token)
            kept, bracket = judge(
                row, settings, maxima, masses, filter_scale, floor, bracket, winner, SPEC
            )
            token, window = tl.where(kept, token, -1), Window(window.start, winner)
    return token
