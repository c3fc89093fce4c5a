"""Places in a row's order, which goes by falling logit and then by rising id."""

from typing import NamedTuple

import triton
import triton.language as tl

from .constants import GROUP, INF
from .primitives import f32, i32


class Cut(NamedTuple):
    """Stands for the tokens ahead of it: a higher logit, or the same and a lower id."""

    logit: tl.tensor
    token: tl.tensor


class Window(NamedTuple):
    """A run of the order: the tokens that are ahead of `stop` and not of `start`."""

    start: Cut
    stop: Cut


@triton.jit
def is_ahead(x: tl.tensor, token: tl.tensor, cut: Cut) -> tl.tensor:
    return (x > cut.logit) | ((x == cut.logit) & (token < cut.token))


@triton.jit
def is_inside(x: tl.tensor, token: tl.tensor, window: Window) -> tl.tensor:
    return is_ahead(x, token, window.stop) & ~is_ahead(x, token, window.start)


@triton.jit
def earlier(a: Cut, b: Cut) -> Cut:
    """Whichever cut has fewer tokens ahead of it."""
    first = is_ahead(a.logit, a.token, b)
    return Cut(tl.where(first, a.logit, b.logit), tl.where(first, a.token, b.token))


@triton.jit
def from_top(stop: Cut) -> Window:
    return Window(Cut(f32(INF), i32(0)), stop)


@triton.jit
def in_window(x: tl.tensor, group: tl.tensor, window: Window, HAS_START: tl.constexpr) -> tl.tensor:
    """For [groups, 64]. Without HAS_START, the window is known to begin at the top."""
    lane, first = tl.arange(0, GROUP)[None, :], group[:, None] * GROUP
    inside = is_ahead(x, lane, Cut(window.stop.logit, window.stop.token - first))
    if HAS_START:
        inside &= ~is_ahead(x, lane, Cut(window.start.logit, window.start.token - first))
    return inside


@triton.jit
def reaches(maxima: tl.tensor, cut: Cut) -> tl.tensor:
    """Which groups may hold a token ahead of the cut."""
    return groups_reach(maxima, tl.arange(0, maxima.shape[0]), cut)


@triton.jit
def groups_reach(maxima: tl.tensor, group: tl.tensor, cut: Cut) -> tl.tensor:
    return is_ahead(maxima, group, Cut(cut.logit, ((cut.token - 1) >> 6) + 1))
