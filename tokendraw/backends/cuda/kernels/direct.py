"""A greedy or shortlisted row with edits or raw logprobs, from one list of its unedited logits.

The scan skips the edits, and only the candidates get them. That is sound if they raise no token
but those that the state lists, and if top-k candidates still reach the floor afterwards.
"""

import triton
import triton.language as tl

from ....interface import state as layout
from .arguments import Extras, Reports, State
from .columns import INTEGER, PURPOSE
from .edits import SPARSE
from .floors import small_top_k_floor
from .gather import gather_from
from .logprobs import blank_logprobs, report_from_list
from .noise import noise_keys
from .primitives import ABSENT, INF, LARGEST, highest, real, unpack, whole
from .row import Row, load_maxima, load_summaries, logits_of
from .scan import Job
from .scores import Noise
from .settings import LARGEST_SHORTLISTED_K
from .shortlist import draw_in_order, in_order, make_scales
from .survey import CANDIDATES

_MAX_RAISED = tl.constexpr(layout.MAX_RAISED)


@triton.jit
def count_raised(job: Job, state: State, SPEC: tl.constexpr) -> tl.tensor:
    raised = whole(0)
    if SPEC.sparse_edits:
        raised = tl.load(state.integers + job.settings.slot * INTEGER.COUNT + INTEGER.RAISED)
    return raised


@triton.jit
def is_direct(row: Row, job: Job, raised: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    plan = job.plan
    direct = plan.greedy & (((job.settings.uses & SPARSE) != 0) | (plan.logprobs >= 0))
    direct = (direct | plan.shortlisted) & plan.valid & ~plan.supported & (raised >= 0)
    direct &= plan.logprobs <= (LARGEST_SHORTLISTED_K if SPEC.raw else -1)
    if SPEC.filters:
        direct &= job.filters.top_n_sigma == 0
    if SPEC.bans:
        direct &= (row.edits.has_bans == 0) & (row.edits.forced < 0)
    return direct


@triton.jit
def draw_directly(
    index: tl.tensor,
    row: Row,
    job: Job,
    raised: tl.tensor,
    extras: Extras,
    reports: Reports,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The token, with its logprobs written; or -1 if the list does not settle it."""
    RAW: tl.constexpr = SPEC.unedited
    settings, plan = job.settings, job.plan
    maxima = load_maxima(row, SPEC)
    masses = maxima
    if SPEC.raw:
        masses = load_summaries(job.more.report_masses, row, plan.reported, 0.0, SPEC)
    if SPEC.logprobs:
        blank_logprobs(index, reports, SPEC)
    noise = Noise(noise_keys(settings, PURPOSE.DRAW), job.mark)
    peak = highest(maxima)

    k = tl.where(plan.greedy, 1, settings.top_k)
    reach = tl.maximum(tl.where((settings.uses & SPARSE) != 0, k + k // 8, k), plan.logprobs)
    token = tl.full((CANDIDATES,), ABSENT, tl.int32)
    raw = tl.zeros((CANDIDATES,), tl.float32)
    x, count = raw, whole(0)
    trying, found = tl.abs(peak) < INF, whole(0) != 0
    while trying:
        floor = small_top_k_floor(maxima, peak, reach, real(-LARGEST))
        token, count = gather_from(row, maxima, floor, RAW)
        token, raw, x = _edit(row, token, count, raised, floor, SPEC)
        # One token at +inf outweighs all the others, and leaves the row to the general route.
        reaching = tl.sum(tl.where(x == INF, -CANDIDATES, (x >= floor).to(tl.int32)), 0)
        fits = count + raised <= CANDIDATES
        found = fits & (reaching >= tl.where(floor == -LARGEST, 1, k))
        trying = fits & ~found & (reaching >= 0) & (floor > -LARGEST)
        reach = tl.maximum(reach + reach // 2, 32)

    winner = whole(-1)
    if found:
        ordered, ordered_ids = in_order(row, x, token, count + raised)
        first, winner = unpack(tl.load(row.candidates))
        if not plan.greedy:
            scales = make_scales(job, first, real(-LARGEST))
            if SPEC.min_p_first:
                x = tl.where(ordered >= scales.last_floor, ordered, -INF)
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
                extras,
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
    floor: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The candidates followed by the raised ids; their raw logits, and their edited ones."""
    RAW: tl.constexpr = SPEC.unedited
    EDITED: tl.constexpr = SPEC.unbanned
    extra = tl.arange(0, CANDIDATES) - count
    if SPEC.bias and raised > 0:
        listed = row.edits.state.raised + row.edits.slot * _MAX_RAISED
        appended = (extra >= 0) & (extra < raised)
        token = tl.where(appended, tl.load(listed + extra, appended, 0), token)
    raw, x = logits_of(row, token, RAW), logits_of(row, token, EDITED)
    if SPEC.bias:
        again = (extra >= 0) & (raw >= floor)
        token, x = tl.where(again, ABSENT + extra, token), tl.where(again, -INF, x)
    return token, raw, x
