"""From one row's group summaries to its token, its status and its reports."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import DraftLogits, Extras, Masks, Reports, Results
from .choose import draw_token
from .columns import PURPOSE, STATUS
from .floors import sigma_floor
from .logprobs import blank_logprobs, report_logprobs
from .masks import report_mask
from .noise import noise_keys
from .primitives import INF, highest, real, shared, whole
from .race import dealt, first_in_order, line_up, no_field
from .row import Cut, Row, Window, from_top, is_ahead, load_summaries, logits_of, summaries_of
from .scan import Job, amend_row
from .scores import Noise
from .support import Support, find_support, only


class Outputs(NamedTuple):
    results: Results
    reports: Reports
    masks: Masks


@shared
def resolve_apart(
    index: tl.tensor,
    row: Row,
    job: Job,
    unamended: tl.tensor,
    has_draft: tl.tensor,
    extras: Extras,
    draft_logits: DraftLogits,
    outputs: Outputs,
    SPEC: tl.constexpr,
) -> None:
    """`resolve`, kept apart so that the direct route has the registers to itself."""
    tl.debug_barrier()
    if SPEC.sparse_edits and unamended:
        amend_row(row, job, SPEC)
    resolve(index, row, job, has_draft, extras, draft_logits, outputs, SPEC)
    tl.debug_barrier()


@triton.jit
def resolve(
    index: tl.tensor,
    row: Row,
    job: Job,
    has_draft: tl.tensor,
    extras: Extras,
    draft_logits: DraftLogits,
    outputs: Outputs,
    SPEC: tl.constexpr,
) -> None:
    plan, results, reports = job.plan, outputs.results, outputs.reports
    maxima = load_summaries(job.scratch.maxima, row, plan.valid, -INF, SPEC)
    # The noise needs no summary, so it is worked out while those are on their way.
    purpose = tl.where(has_draft, PURPOSE.DRAW_AFTER_REJECTION, PURPOSE.DRAW)
    noise = Noise(noise_keys(job.settings, purpose), job.mark)
    field, masses = no_field(maxima), tl.zeros_like(maxima)
    if SPEC.lean and plan.valid & ~plan.greedy & ~plan.shortlisted:
        if plan.weighed:
            masses = summaries_of(job.scratch.masses, row, dealt(SPEC), True, 0.0, SPEC)
        field = line_up(row, job, noise, SPEC)
    peak = highest(maxima)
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
                noise,
                field,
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
        report_mask(index, row, window, outputs.masks, SPEC)


@triton.jit
def _including(row: Row, support: Support, token: tl.tensor, SPEC: tl.constexpr) -> Support:
    """The draw and the search round differently, so at a near-tie the draw has the last word."""
    stop, drawn = support.window.stop, Cut(logits_of(row, token, SPEC), token + 1)
    if not is_ahead(drawn.logit, token, stop):
        stop = drawn
    return Support(Window(support.window.start, stop), support.first, support.mass, support.moment)
