"""From one row's group summaries to its token, its status and its reports."""

import triton
import triton.language as tl

from .arguments import DraftLogits, Extras, Masks, Reports, Results
from .choose import draw_token
from .columns import STATUS
from .floors import sigma_floor
from .logprobs import blank_logprobs, report_logprobs
from .masks import report_mask
from .primitives import INF, max_or_nan, real, whole
from .race import first_in_order
from .row import Cut, Row, Window, from_top, is_ahead, load_summaries, logit_of
from .scan import Job
from .support import Support, find_support, only


@triton.jit
def resolve(
    index: tl.tensor,
    row: Row,
    job: Job,
    has_draft: tl.tensor,
    extras: Extras,
    draft_logits: DraftLogits,
    results: Results,
    reports: Reports,
    masks: Masks,
    SPEC: tl.constexpr,
) -> None:
    plan = job.plan
    maxima = load_summaries(job.scratch.maxima, row, plan.valid, -INF, SPEC)
    masses = load_summaries(job.scratch.masses, row, plan.valid & plan.weighed, 0.0, SPEC)
    peak = max_or_nan(maxima, 0)
    status = tl.where(peak != peak, STATUS.NAN, tl.where(peak == -INF, STATUS.EMPTY, STATUS.OK))
    status = tl.where(plan.valid, status, tl.where(job.settings.padding, STATUS.OK, STATUS.INVALID))
    if SPEC.logprobs:
        blank_logprobs(index, reports, SPEC)

    token, window = whole(0), from_top(Cut(real(INF), whole(0)))
    if peak > -INF:
        if plan.greedy | plan.supported:
            token = first_in_order(row, maxima, peak, SPEC)
        support = only(Cut(peak, token))
        if not plan.greedy:
            floor = sigma_floor(row, job, maxima, peak, SPEC)
            if SPEC.supported and plan.supported:
                weigh = has_draft | ((plan.logprobs >= 0) & ~plan.reported)
                support = find_support(row, job, support.first, floor, weigh, SPEC)
            token = draw_token(
                index,
                row,
                job,
                maxima,
                masses,
                peak,
                floor,
                support,
                has_draft,
                extras,
                draft_logits,
                SPEC,
            )
            if (SPEC.masks or SPEC.processed) and plan.supported & plan.judged:
                support = _including(row, support, token, SPEC)
        window = support.window
        if SPEC.logprobs and plan.logprobs >= 0:
            report_logprobs(index, row, job, support, token, extras, reports, SPEC)
    tl.store(results.tokens + index, token)
    tl.store(results.statuses + index, status)
    if SPEC.masks:
        report_mask(index, row, window, masks, SPEC)


@triton.jit
def _including(row: Row, support: Support, token: tl.tensor, SPEC: tl.constexpr) -> Support:
    """The draw and the search round differently, so at a near-tie the draw has the last word."""
    stop, drawn = support.window.stop, Cut(logit_of(row, token, SPEC), token + 1)
    if not is_ahead(drawn.logit, token, stop):
        stop = drawn
    return Support(Window(support.window.start, stop), support.first, support.mass, support.moment)
