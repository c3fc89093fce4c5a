"""From one row's group summaries to its token, its status and its reports."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import DraftLogits, Masks, OptionalInputs, Reports, Results
from ..base.constants import INF, PURPOSE, ROUTE, STATUS
from ..base.order import Cut, Window, from_top, is_ahead
from ..base.primitives import f32, highest, i32, noinline
from ..cutoffs.support import Support, find_support, only
from ..reports.logprobs import blank_logprobs, report_logprobs
from ..reports.masks import report_mask
from ..rows.noise import noise_keys
from ..rows.row import Row, load_summaries, logits_of, note, summaries_of
from ..rows.scores import Noise
from ..summaries.argmax import first_in_order
from ..summaries.scan import Job, rescan_row
from ..summaries.thresholds import sigma_threshold
from .choose import draw_token
from .race import lane_order, load_bound_terms, no_terms


class Outputs(NamedTuple):
    results: Results
    reports: Reports
    masks: Masks


@noinline
def resolve_noinline(
    index: tl.tensor,
    row: Row,
    job: Job,
    stale: tl.tensor,
    has_draft: tl.tensor,
    optional: OptionalInputs,
    draft_logits: DraftLogits,
    outputs: Outputs,
    SPEC: tl.constexpr,
) -> None:
    """`resolve`, called so that late edits have the registers. A `stale` scan skipped edits."""
    tl.debug_barrier()
    if SPEC.sparse_edits and stale:
        rescan_row(row, job, SPEC)
    resolve(index, row, job, has_draft, optional, draft_logits, outputs, SPEC)
    tl.debug_barrier()


@triton.jit
def resolve(
    index: tl.tensor,
    row: Row,
    job: Job,
    has_draft: tl.tensor,
    optional: OptionalInputs,
    draft_logits: DraftLogits,
    outputs: Outputs,
    SPEC: tl.constexpr,
) -> None:
    plan, results, reports = job.plan, outputs.results, outputs.reports
    maxima = load_summaries(job.scratch.maxima, row, plan.valid, -INF, SPEC)
    # The noise needs no summary, so it is worked out while those are on their way.
    purpose = tl.where(has_draft, PURPOSE.DRAW_AFTER_REJECTION, PURPOSE.DRAW)
    noise = Noise(noise_keys(job.settings, purpose), job.watermark)
    terms, masses = no_terms(maxima), tl.zeros_like(maxima)
    if SPEC.inline_race and plan.valid & ~plan.greedy & ~plan.shortlisted:
        if plan.weighed:
            masses = summaries_of(job.scratch.masses, row, lane_order(SPEC), True, 0.0, SPEC)
        terms = load_bound_terms(row, job, noise, SPEC)
    peak = highest(maxima)
    status = tl.where(peak != peak, STATUS.NAN, tl.where(peak == -INF, STATUS.EMPTY, STATUS.OK))
    status = tl.where(plan.valid, status, tl.where(job.settings.padding, STATUS.OK, STATUS.INVALID))
    if SPEC.logprobs:
        blank_logprobs(index, reports, SPEC)

    token, window = i32(0), from_top(Cut(f32(INF), i32(0)))
    if peak > -INF:
        if plan.greedy | plan.needs_support:
            token = first_in_order(row, maxima, peak, SPEC)
        support = only(Cut(peak, token))
        if plan.greedy:
            note(row, ROUTE.ARGMAX, SPEC)
        else:
            threshold = sigma_threshold(row, job, maxima, peak, SPEC)
            if SPEC.needs_support and plan.needs_support:
                weigh = has_draft | ((plan.logprobs >= 0) & ~plan.reported)
                support = find_support(row, job, support.first, threshold, weigh, SPEC)
            token = draw_token(
                index,
                row,
                job,
                maxima,
                masses,
                noise,
                terms,
                peak,
                threshold,
                support,
                has_draft,
                optional,
                draft_logits,
                SPEC,
            )
            if (SPEC.masks or SPEC.processed) and plan.needs_support & plan.top_k_or_p:
                support = _including(row, support, token, SPEC)
        window = support.window
        if SPEC.logprobs and plan.logprobs >= 0:
            report_logprobs(index, row, job, support, token, optional, reports, SPEC)
    found = token < row.vocab  # not if another stream has changed the logits since the scan
    tl.store(results.tokens + index, tl.where(found, token, 0))
    tl.store(results.statuses + index, tl.where(found, status, STATUS.INVALID))
    if SPEC.masks:
        report_mask(index, row, window, outputs.masks, SPEC)


@triton.jit
def _including(row: Row, support: Support, token: tl.tensor, SPEC: tl.constexpr) -> Support:
    """Widen the support to hold the token: at a near-tie, draw and search may round apart."""
    stop, drawn = support.window.stop, Cut(logits_of(row, token, SPEC), token + 1)
    if not is_ahead(drawn.logit, token, stop):
        stop = drawn
    return Support(Window(support.window.start, stop), support.first, support.mass, support.moment)
