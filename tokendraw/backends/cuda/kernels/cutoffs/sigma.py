"""Top-n-sigma after other filters, whose cuts the scan's summaries know nothing of."""

import triton.language as tl

from ..base.compact import compact_groups, listed_groups
from ..base.order import Window, in_window, reaches
from ..base.primitives import noinline, rounded_up
from ..rows.row import Row, fetch, load_maxima, values


@noinline
def sigma_in_window(
    row: Row, window: Window, peak: tl.tensor, n: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """`peak - n * std` over a window whose highest logit, `peak`, is finite."""
    tl.debug_barrier()
    SPAN: tl.constexpr = SPEC.span // 2
    listed = compact_groups(row.listed, reaches(load_maxima(row, SPEC), window.stop))
    counts = tl.zeros((SPAN,), tl.int32)
    sums, squares = tl.zeros((SPAN,), tl.float64), tl.zeros((SPAN,), tl.float64)
    for done in range(0, listed, SPAN):
        group = listed_groups(row.listed, done, listed, SPAN)
        x = values(row, group, fetch(row, group, SPEC), SPEC)
        inside = in_window(x, group, window, True)
        gaps = tl.where(inside, x, peak).to(tl.float64) - peak.to(tl.float64)
        counts += tl.sum(inside.to(tl.int32), 1)
        sums += tl.sum(gaps, 1)
        squares += tl.sum(gaps * gaps, 1)
    count = tl.sum(counts, 0).to(tl.float64)
    mean = tl.sum(sums, 0) / count
    deviation = tl.sqrt(tl.maximum(tl.sum(squares, 0) / count - mean * mean, 0.0))
    tl.debug_barrier()
    return rounded_up(peak.to(tl.float64) - n.to(tl.float64) * deviation)
