"""Speculative rejection sampling: keep a draft with chance min(p / q, 1), or draw from p - q."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import DraftLogits, OptionalInputs
from ..base.constants import INF, PURPOSE, ROUTE, SMALLEST_NORMAL
from ..base.order import Window, is_inside
from ..base.primitives import f32, false, i32, log2, max_or_nan, noinline, tokens_of, total, widen
from ..base.softmax import Scale, make_scale, weight
from ..rows.history import draft_place
from ..rows.noise import coin
from ..rows.row import Row, load_summaries, logits_of, note
from ..summaries.scan import Job


class Proposal(NamedTuple):
    """q, the distribution that a row's draft was drawn from."""

    active: tl.tensor
    draft: tl.tensor
    offset: tl.tensor
    scale: Scale
    ratio: tl.tensor  # p's softmax denominator over q's


@triton.jit
def locate_draft(
    index: tl.tensor, optional: OptionalInputs, logits: DraftLogits
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether the row has a draft to verify, where that is among the drafts, and its logits."""
    owner, depth = draft_place(index, optional)
    count = tl.load(optional.draft_counts + owner, logits.given != 0, 0)
    has_draft = (depth < count) & (depth < optional.width)
    offset = owner * logits.request_stride + depth.to(tl.int64) * logits.row_stride
    return has_draft, owner * optional.width + depth, offset


@triton.jit
def _draft_logits(
    logits: DraftLogits, offset: tl.tensor, token: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    place = offset + token.to(tl.int64) * logits.column_stride
    if logits.wide != 0:
        x = tl.load(logits.start.to(tl.pointer_type(tl.float32)) + place, inside, -INF)
    else:
        x = widen(tl.load(logits.start + place, inside, -INF))
    return x


@triton.jit
def no_proposal(scale: Scale) -> Proposal:
    return Proposal(false(), i32(0), tl.zeros((), tl.int64), scale, f32(0))


@noinline
def verify_draft(
    index: tl.tensor,
    row: Row,
    job: Job,
    window: Window,
    scale: Scale,
    mass: tl.tensor,
    optional: OptionalInputs,
    logits: DraftLogits,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, Proposal]:
    """The draft if `u * q < p`, or else -1; and q, inactive if it cannot give the draft."""
    tl.debug_barrier()
    note(row, ROUTE.REJECTION, SPEC)
    _, place, offset = locate_draft(index, optional, logits)
    given = tl.load(optional.drafts + place)
    inside = (given >= 0) & (given < row.vocab)
    draft = tl.where(inside, given, 0).to(tl.int32)
    maxima = load_summaries(job.buffers.draft_maxima, row, job.plan.valid, -INF, SPEC)
    masses = load_summaries(job.buffers.draft_masses, row, job.plan.valid, 0.0, SPEC)
    own_scale = make_scale(max_or_nan(maxima, 0), f32(1))
    finite = own_scale.peak > -INF
    own_mass = total(tl.where(finite, masses * weight(maxima, own_scale), 0.0))
    probability = weight(_draft_logits(logits, offset, draft, inside), own_scale) / own_mass
    usable = inside & finite & (probability >= SMALLEST_NORMAL)

    x = logits_of(row, draft, SPEC)
    kept = is_inside(x, draft, window)
    toss = coin(job.settings, PURPOSE.ACCEPT_DRAFT)
    accepted = usable & kept & (toss * probability < weight(x, scale) / mass)
    tl.debug_barrier()
    return tl.where(accepted, draft, -1), Proposal(
        usable, draft, offset, own_scale, mass / own_mass
    )


@triton.jit
def residual_levels(
    proposal: Proposal, logits: DraftLogits, row: Row, group: tl.tensor, levels: tl.tensor
) -> tl.tensor:
    """log2 of max(p - q, 0), in the unit of `levels`: p's peak is 1."""
    token = tokens_of(group)
    x = _draft_logits(logits, proposal.offset, token, token < row.vocab)
    residual = tl.exp2(levels) - weight(x, proposal.scale) * proposal.ratio
    return tl.where((residual > 0) & (token != proposal.draft), log2(residual), -INF)
