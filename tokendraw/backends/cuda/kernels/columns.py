"""The interface's enums as constants that kernels can read, such as `INTEGER.USES`."""

from enum import IntEnum, auto
from types import ModuleType
from typing import Any

from ....interface.noise import Purpose
from ....interface.result import Status
from ....interface.state import Integer, Real, Uses
from ..spec import STAGES


class Fact(IntEnum):
    """What the prepare kernel works out for a row."""

    BANS = 0  # whether its words in `bans` are filled in
    FORCED = auto()  # a token, or -1
    MARKED = auto()
    MARK = auto()  # five words: see `watermark.Mark`


FACT_COLUMNS = Fact.MARK + 5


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
FACT = _constants("Fact", Fact.__members__, int(FACT_COLUMNS))
STAGE = _constants("Stage", {name: code for code, name in enumerate(STAGES)})
