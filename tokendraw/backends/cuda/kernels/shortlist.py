"""The draw under a small top-k: gather the few candidates, sort them, and hash only those."""

import triton
import triton.language as tl

from .judge import top_p_share
from .primitives import INF, NO_ID, from_fixed, to_fixed, unpack, whole
from .row import Cut, Row, Scale, from_top, level, weight
from .scores import Noise, best_of, score
from .settings import Settings
from .survey import CANDIDATES, GATHER, by_logit, load_candidates, sort_candidates, survey


@triton.jit
def draw_from_shortlist(
    row: Row,
    settings: Settings,
    maxima: tl.tensor,
    filter_scale: Scale,
    scale: Scale,
    floor: tl.tensor,
    last_floor: tl.tensor,
    noise: Noise,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The token, or -1 if too many reach `floor`. `last_floor` applies after top-p."""
    window = from_top(Cut(floor, whole(NO_ID)))
    count = survey(row, maxima, scale, window, by_logit(window), GATHER, SPEC).tokens
    winner = whole(-1)
    if count <= CANDIDATES:
        sort_candidates(row, count)
        x, tag = unpack(load_candidates(row, count))
        rank = tl.arange(0, CANDIDATES)
        kept = rank < tl.minimum(count, settings.top_k)
        if settings.top_p < 1:
            mass = to_fixed(tl.where(kept, weight(x, filter_scale), 0.0))
            limit = top_p_share(settings.top_p) * from_fixed(tl.sum(mass, 0))
            kept &= (from_fixed(tl.cumsum(mass, 0) - mass) < limit) | (rank == 0)
        x = tl.where(kept & (x >= last_floor), x, -INF)
        scores = score(x, level(x, scale), tag >> 1, scale, noise, SPEC)
        winner = best_of(scores, tag >> 1, SPEC)[1]
    return winner
