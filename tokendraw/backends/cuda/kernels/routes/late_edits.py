"""Greedy or small top-k with bias, penalties or raw logprobs: select first, and edit afterwards.

The scan skips the edits. The candidates are the raw logits that reach a threshold, and the tokens
that a bias raises. Every other token can only fall, so if k candidates still reach the threshold
once edited, the top k are among them. If not, the threshold is lowered.
"""

import triton
import triton.language as tl

from ..base.arguments import OptionalInputs, Reports, State
from ..base.constants import ABSENT, CANDIDATES, INF, INTEGER, LARGEST, MAX_RAISED, PURPOSE, ROUTE
from ..base.primitives import f32, false, highest, i32, unpack
from ..reports.logprobs import blank_logprobs, report_from_list
from ..rows.edits import SPARSE
from ..rows.noise import noise_keys
from ..rows.row import Row, load_maxima, load_summaries, logits_of, note
from ..rows.scores import Noise
from ..rows.settings import LARGEST_SHORTLISTED_K
from ..summaries.gather import gather_from
from ..summaries.scan import Job
from ..summaries.thresholds import small_top_k_threshold
from .shortlist import draw_in_order, in_order, make_scales


@triton.jit
def count_raised(job: Job, state: State, SPEC: tl.constexpr) -> tl.tensor:
    """How many tokens have a positive bias; negative if the edits may raise unlisted ones."""
    raised = i32(0)
    if SPEC.sparse_edits:
        raised = tl.load(state.integers + job.settings.slot * INTEGER.COUNT + INTEGER.RAISED)
    return raised


@triton.jit
def can_edit_late(row: Row, job: Job, raised: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    plan = job.plan
    late_edits = plan.greedy & (((job.settings.uses & SPARSE) != 0) | (plan.logprobs >= 0))
    late_edits = (late_edits | plan.shortlisted) & plan.valid & ~plan.needs_support & (raised >= 0)
    late_edits &= plan.logprobs <= (LARGEST_SHORTLISTED_K if SPEC.raw else -1)
    if SPEC.top_p_first:
        late_edits &= ~plan.weighed  # top-p needs the edited mass of the whole row
    if SPEC.filters:
        late_edits &= job.filters.top_n_sigma == 0
    if SPEC.bans:
        late_edits &= (row.edits.has_bans == 0) & (row.edits.forced < 0)
    return late_edits


@triton.jit
def draw_with_late_edits(
    index: tl.tensor,
    row: Row,
    job: Job,
    raised: tl.tensor,
    optional: OptionalInputs,
    reports: Reports,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The token, with its logprobs written; or -1 if the row needs the general route."""
    RAW: tl.constexpr = SPEC.unedited
    settings, plan = job.settings, job.plan
    maxima = load_maxima(row, SPEC)
    masses = maxima
    if SPEC.raw:
        masses = load_summaries(job.buffers.report_masses, row, plan.reported, 0.0, SPEC)
    if SPEC.logprobs:
        blank_logprobs(index, reports, SPEC)
    noise = Noise(noise_keys(settings, PURPOSE.DRAW), job.watermark)
    peak = highest(maxima)

    k = tl.where(plan.greedy, 1, settings.top_k)
    reach = tl.maximum(tl.where((settings.uses & SPARSE) != 0, k + k // 8, k), plan.logprobs)
    token = tl.full((CANDIDATES,), ABSENT, tl.int32)
    raw = tl.zeros((CANDIDATES,), tl.float32)
    x, count = raw, i32(0)
    trying, found = tl.abs(peak) < INF, false()
    while trying:
        threshold = small_top_k_threshold(maxima, peak, reach, f32(-LARGEST))
        token, count = gather_from(row, maxima, threshold, RAW)
        token, raw, x = _edit(row, token, count, raised, threshold, SPEC)
        # One token at +inf outweighs all the others, and leaves the row to the general route.
        reaching = tl.sum(tl.where(x == INF, -CANDIDATES, (x >= threshold).to(tl.int32)), 0)
        fits = count + raised <= CANDIDATES
        found = fits & (reaching >= tl.where(threshold == -LARGEST, 1, k))
        trying = fits & ~found & (reaching >= 0) & (threshold > -LARGEST)
        reach = tl.maximum(reach + reach // 2, 32)

    winner = i32(-1)
    if found:
        note(row, ROUTE.LATE_EDITS, SPEC)
        ordered, ordered_ids = in_order(row, x, token, count + raised, INLINE=True)
        first, winner = unpack(tl.load(row.candidates))
        if not plan.greedy:
            scales = make_scales(job, first, f32(-LARGEST))
            if SPEC.min_p_first:
                x = tl.where(ordered >= scales.min_p_logit, ordered, -INF)
            else:
                x = ordered
            winner = draw_in_order(x, ordered_ids, settings, scales, None, noise, SPEC)
        if SPEC.raw and plan.reported:
            if SPEC.sparse_edits and (settings.uses & SPARSE) != 0:
                ordered, ordered_ids = in_order(row, raw, token, count)
            report_from_list(
                index,
                row,
                job,
                maxima,
                masses,
                peak,
                ordered,
                ordered_ids,
                winner,
                optional,
                reports,
                SPEC,
            )
    return winner


@triton.jit
def _edit(
    row: Row,
    token: tl.tensor,
    count: tl.tensor,
    raised: tl.tensor,
    threshold: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The candidates followed by the raised ids; their raw logits, and their edited ones."""
    RAW: tl.constexpr = SPEC.unedited
    EDITED: tl.constexpr = SPEC.unbanned
    extra = tl.arange(0, CANDIDATES) - count
    if SPEC.bias and raised > 0:
        listed = row.edits.state.raised + row.edits.slot * MAX_RAISED
        appended = (extra >= 0) & (extra < raised)
        token = tl.where(appended, tl.load(listed + extra, appended, 0), token)
    raw, x = logits_of(row, token, RAW), logits_of(row, token, EDITED)
    if SPEC.bias:
        again = (extra >= 0) & (raw >= threshold)
        token, x = tl.where(again, ABSENT + extra, token), tl.where(again, -INF, x)
    return token, raw, x
