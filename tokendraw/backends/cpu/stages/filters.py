"""Top-n-sigma, typical-p, the epsilon and eta cut-offs, and XTC.

Typical-p and XTC also drop the head of the order. The row is then read through a view that hides
those tokens, so that all that follows sees a prefix again.
"""

import math

import numpy as np

from ....interface.limits import GROUP, MAX_SPARED
from ....interface.orders import Stage
from ....interface.state import Real, Uses
from ..kernels.cutoffs import level_cutoff
from ..kernels.mass import softmax_at
from ..kernels.records import Call, Draw, Row, as_call, as_draw, as_row
from ..kernels.row import ALL_TIES, Cutoff, kept, live_groups, nth_tie, open_group, peak_logit
from ..simd.lanes import convert, highest, load, lowest, real_total, store, where
from ..simd.native import compiled, inlined, invoke
from ..simd.predicates import count, true_lanes
from .lookup import kept_logit
from .moments import moments
from .support import narrow
from .typical import typical_range


def apply_filter(call_address: int, draw_address: int) -> int:
    """Apply `draw.filter_stage` to the support so far."""
    draw = as_draw(draw_address)
    row, reals, stage = draw.row, draw.reals, draw.filter_stage
    cutoff = Cutoff(draw.cutoff_logit, draw.cutoff_token)
    softmax = softmax_at(draw.peak, draw.filter_temperature)
    if stage == Stage.TOP_N_SIGMA.value:
        if draw.peak < np.inf:
            reach = reals[Real.TOP_N_SIGMA.value] * _deviation(row, draw.peak, cutoff)
            narrow(draw, level_cutoff(softmax_at(draw.peak, 1.0), -reach))
        return 0
    log_total, entropy = moments(row, softmax, cutoff)
    if stage == Stage.TYPICAL_P.value:
        share = np.float64(reals[Real.TYPICAL_P.value])
        low, high = typical_range(row, softmax, cutoff, log_total - entropy, share)
        narrow(draw, Cutoff(low, int(np.int64(ALL_TIES))))
        if high < draw.peak:
            drop_head(draw, Cutoff(high, int(np.int64(-1))))
    elif stage == Stage.XTC.value:
        least = math.log(np.float64(reals[Real.XTC_THRESHOLD.value])) + log_total
        if least <= 0:
            likely = level_cutoff(softmax, least)
            logit, token = last_kept(row, likely if likely.logit > cutoff.logit else cutoff)
            head = Cutoff(logit, token - 1)
            if not _has_spared(as_call(call_address), draw, head):
                drop_head(draw, head)
    else:
        least = math.log(np.float64(reals[Real.EPSILON_CUTOFF.value]))
        if stage == Stage.ETA_CUTOFF.value:
            eta = math.log(np.float64(reals[Real.ETA_CUTOFF.value]))
            least = min(eta, eta / 2 - entropy)
        least += log_total
        narrow(draw, level_cutoff(softmax, least) if least <= 0 else Cutoff(draw.peak, draw.first))
    return 0


@inlined
def _has_spared(call: Call, draw: Draw, head: Cutoff) -> bool:
    for place in range(MAX_SPARED if draw.uses & Uses.SPARED.value else 0):
        token = int(np.int64(call.state.spared[draw.slot * MAX_SPARED + place]))
        reaches = token >= 0 and draw.row.maxima[token // GROUP] >= head.logit
        if reaches and kept_logit(draw.row, head, token) > -np.inf:
            return True
    return False


@inlined
def _deviation(row: Row, peak: np.float32, cutoff: Cutoff) -> float:
    """Gaps are taken from the peak, one of the values, so the sums cancel by 20 bits at most."""
    size, total, squares = 0, 0.0, 0.0
    for group in range(row.groups):
        logits = open_group(row, group)
        taken = kept(cutoff, logits, group)
        gaps = convert(where(taken, logits, peak), np.float64) - peak
        size += count(taken)
        total, squares = total + real_total(gaps), squares + real_total(gaps * gaps)
    return math.sqrt(max(squares / size - (total / size) ** 2, 0.0))


@inlined
def last_kept(row: Row, cutoff: Cutoff) -> tuple[np.float32, int]:
    logit, token = np.float32(np.inf), 0
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(live_groups(row, cutoff, block)):
            group = block + offset
            logits = open_group(row, group)
            taken = kept(cutoff, logits, group)
            logit = min(logit, lowest(where(taken, logits, np.inf)))
            for lane in true_lanes(taken & (logits == logit)):
                token = group * GROUP + lane
    return logit, token


@compiled
def drop_head(draw: Draw, head: Cutoff) -> None:
    """Hide the tokens that `head` keeps. It must leave one, and reach past any earlier head."""
    source, row = draw.row, draw.trimmed
    draw.head_logit, draw.head_token = head
    for block in range(0, row.groups, GROUP):
        maxima = load(source.maxima, block)
        store(row.maxima, block, maxima)
        for offset in true_lanes(maxima >= head.logit):
            row.maxima[block + offset] = highest(open_group(row, block + offset))
    draw.row, draw.peak = row, peak_logit(row)
    draw.first = nth_tie(row, draw.peak, np.int64(1))


def read_trimmed(row_address: int, first_group: int, length: int) -> int:
    draw = as_draw(as_row(row_address).draw)
    source, head = draw.unfiltered, Cutoff(draw.head_logit, draw.head_token)
    invoke(source.read, source, first_group, length)
    for offset in range(length):
        logits = load(source.opened, offset * GROUP)
        hidden = kept(head, logits, first_group + offset)
        store(source.opened, offset * GROUP, where(hidden, -np.inf, logits))
    return 0
