"""The structs that Python fills in, and the keys of `interface.keys` for compiled code."""

from enum import IntEnum, auto

import numpy as np

from ....interface.keys import ID_BITS
from ....interface.noise import WORD
from ..kernels.records import Row
from ..kernels.row import Cutoff
from ..simd.native import inlined
from ..simd.structs import Float32s, Int32s, Int64s, caster, struct


class Operation(IntEnum):
    SCAN = 0
    JOIN = auto()
    NARROW = auto()
    LIKELIEST = auto()
    TALLY = auto()
    CUT_TIES = auto()
    WEIGH = auto()
    KEYS_OF = auto()
    RACE = auto()
    DESCRIBE = auto()
    REPORT = auto()


@struct
class Held:
    """Where one row's slice lies. The `logits` of the row's raw `Row` is the address of this."""

    start: int
    stop: int
    logits: int  # address of the logit of `start`
    column_bytes: int
    part: Row  # some of the slice, from column 0, for the functions of its dtype
    failure: int  # the key that stands for the row if it is not to be drawn from, or else 0


@struct
class Task:
    """One operation's arguments. Each uses a few."""

    operation: int
    heated: bool  # the filters see the temperature
    column_bytes: int
    window: Int64s
    given: Int64s
    ids: Int32s
    out: Int64s
    width: int  # of a list
    ranks: int
    status: Int32s
    reals: Float32s
    stages: int  # a `Stage`, or several of STAGE_BITS each, the first one lowest
    thorough: bool
    done: int
    rounds: int
    bins: Int64s
    progress: Int64s


as_held, as_task = caster(Held), caster(Task)


@inlined
def to_key(logit: np.float32, token: int) -> int:
    bits = int(np.int64(np.float32(logit + np.float32(0)).view(np.int32)))
    return (bits ^ (bits >> 31 & ID_BITS)) << 32 | (token ^ ID_BITS) & WORD


@inlined
def from_key(key: int) -> Cutoff:
    rank = key >> 32
    logit = np.int32(rank ^ (rank >> 31 & ID_BITS)).view(np.float32)
    return Cutoff(logit, int(np.int64(np.int32(key))) ^ ID_BITS)
