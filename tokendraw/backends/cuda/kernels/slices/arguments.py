"""What these kernels take beside the draw's own arguments, and the interface's constants."""

from typing import NamedTuple

import triton.language as tl

from .....interface import keys, orders
from ..base.arguments import Floats, Int, Ints, Longs

ALL_TIES, NOTHING = tl.constexpr(keys.ALL_TIES), tl.constexpr(keys.NOTHING)
HAS_NAN, IS_INVALID = tl.constexpr(keys.HAS_NAN), tl.constexpr(keys.IS_INVALID)
MIN_P = tl.constexpr(int(orders.Stage.MIN_P))
TOP_K = tl.constexpr(int(orders.Stage.TOP_K))
TOP_P = tl.constexpr(int(orders.Stage.TOP_P))
TYPICAL_P = tl.constexpr(int(orders.Stage.TYPICAL_P))


class Part(NamedTuple):
    start: Int
    stop: Int
    with_temperature: Int  # the filters see the temperature
    raw: Int  # logprobs do not
    max_logprobs: Int
    seeds: Longs  # by slot: the first rank's, which the join leaves here


class Task(NamedTuple):
    """One operation's arguments. Each uses a few."""

    window: Longs = 0
    given: Longs = 0
    out: Longs = 0
    status: Ints = 0
    reals: Floats = 0
    bins: Longs = 0
    progress: Longs = 0
    windowed: Int = 0
    width: Int = 0  # of a list
    ranks: Int = 0
    stages: Int = 0  # a `Stage`, or several packed
    thorough: Int = 0
    done: Int = 0
    rounds: Int = 0
