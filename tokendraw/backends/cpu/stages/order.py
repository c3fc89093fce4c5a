"""An order of filters as one integer, so that it is a run-time value."""

from enum import IntEnum, auto
from functools import cache

from ....interface.features import ORDERS

STEP_BITS = 4


class Step(IntEnum):
    TEMPERATURE = 1
    MIN_P = auto()
    TOP_K = auto()
    TOP_P = auto()
    TOP_N_SIGMA = auto()
    TYPICAL_P = auto()
    EPSILON_CUTOFF = auto()
    ETA_CUTOFF = auto()
    XTC = auto()


@cache
def pack_order(order: str) -> int:
    """The first step is in the lowest bits."""
    return sum(Step[name.upper()] << place * STEP_BITS for place, name in enumerate(ORDERS[order]))
