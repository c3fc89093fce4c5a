"""The one pass over the logits: each group's maximum and, for filtered rows, its mass."""

import triton
import triton.language as tl

from .primitives import GROUP, INF, NO_GROUP, group_sums, level_factors, max_or_nan, widen
from .row import Row, Settings, fetch, values


@triton.jit
def scan(
    row: Row, settings: Settings, fetched: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> None:
    """Summarise groups `start` to `stop`, a tile at a time. The first tile comes `fetched`."""
    TILE: tl.constexpr = fetched.shape[0]
    unit, factor = level_factors(settings.temperature, tl.full((), INF, tl.float32))
    for first in range(start, tl.where(settings.valid, stop, start), TILE):
        group = first + tl.arange(0, TILE)
        following = fetch(
            row, tl.where(stop > first + TILE, first + TILE, NO_GROUP) + tl.arange(0, TILE)
        )
        x = widen(fetched)
        if row.vocab < (first + TILE) * GROUP:
            x = values(row, group, fetched)
        maximum = max_or_nan(x, 1)
        tl.store(row.maxima + group, maximum, group < row.groups)
        if settings.filtered:
            mass = group_sums(tl.exp2(tl.fma(x, unit, (-maximum * unit)[:, None]) * factor))
            mass = tl.where(tl.abs(maximum) < INF, mass, GROUP)  # a bound will do for infinities
            tl.store(row.masses + group, mass, group < row.groups)
        fetched = following
