"""Limits, special values and enums, in a form that kernels can read, such as `INTEGER.USES`."""

from enum import IntEnum, auto
from types import ModuleType
from typing import Any

import triton.language as tl

from .....interface import limits, state
from .....interface.admission import Word
from .....interface.noise import Purpose
from .....interface.result import Status
from .....interface.state import Integer, Real, Uses
from . import spec
from .routes import Route

GROUP = tl.constexpr(limits.GROUP)
INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(limits.FLOAT32_MAX)
NO_ID = tl.constexpr(2**31 - 1)  # above every token id
NO_GROUP = tl.constexpr(limits.MAX_VOCAB_SIZE // limits.GROUP)  # past every vocabulary
ABSENT = tl.constexpr(limits.MAX_VOCAB_SIZE)  # the first id of that group
LN2 = tl.constexpr(0.6931471805599453)
LOG2E = tl.constexpr(1.4426950408889634)
SMALLEST_NORMAL = tl.constexpr(2.0**-126)
THREADS = tl.constexpr(spec.THREADS)
ALIGNED_GROUPS = tl.constexpr(spec.ALIGNED_GROUPS)
CANDIDATES = THREADS  # the length of a row's list of candidate tokens
TRACE = tl.constexpr(2)  # words after that list, in a traced kernel; two keep the alignment
COUNT_MASK = tl.constexpr(state.COUNT_MASK)
MAX_BREAKER_SEQUENCES = tl.constexpr(limits.MAX_BREAKER_SEQUENCES)
MAX_CLOSING = tl.constexpr(limits.MAX_CLOSING)
MAX_COUNTER = tl.constexpr(limits.MAX_COUNTER)
MAX_LOGPROBS = tl.constexpr(limits.MAX_LOGPROBS)
MAX_MATCH = tl.constexpr(limits.MAX_MATCH)
MAX_RAISED = tl.constexpr(state.MAX_RAISED)
MAX_SEQUENCE = tl.constexpr(limits.MAX_SEQUENCE)
MAX_SPARED = tl.constexpr(limits.MAX_SPARED)
SPILL = tl.constexpr(state.SPILL)
TOP_P_MARGIN = tl.constexpr(limits.TOP_P_MARGIN)
NO_TOKEN = tl.constexpr(state.PLACEHOLDER)  # equals no id, and no padding in a stored sequence


class Prepared(IntEnum):
    """What the prepare kernel works out for a row."""

    BANS = 0  # whether its words in `bans` are filled in
    FORCED = auto()  # a token, or -1
    WATERMARKED = auto()
    WATERMARK_KEYS = auto()  # five words: see `watermark.WatermarkKeys`


PREPARED_COLUMNS = Prepared.WATERMARK_KEYS + 5


def _constants(name: str, members: Any, count: int | None = None) -> Any:
    """A module, as that is the one kind of namespace that Triton lets a kernel refer to."""
    values = {key.upper(): int(value) for key, value in members.items()}
    values["COUNT"] = count or len(values)
    constants = ModuleType(name)
    vars(constants).update(values)
    return constants


REAL = _constants("Real", Real.__members__)
INTEGER = _constants("Integer", Integer.__members__)
USES = _constants("Uses", Uses.__members__)
STATUS = _constants("Status", Status.__members__)
PURPOSE = _constants("Purpose", Purpose.__members__)
WORD = _constants("Word", Word.__members__)
PREPARED = _constants("Prepared", Prepared.__members__, int(PREPARED_COLUMNS))
ROUTE = _constants("Route", Route.__members__)
STAGE = _constants("Stage", {name: code for code, name in enumerate(spec.STAGES)})
