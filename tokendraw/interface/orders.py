"""The stages between a row's edits and its draw, and the orders that they come in."""

from collections.abc import Collection, Iterable
from enum import IntEnum, auto

from .errors import BackendError


class Stage(IntEnum):
    """The filters and temperature. Backends are given these numbers, so add only at the end."""

    MIN_P = 1  # 0 ends a packed order
    TOP_K = auto()
    TOP_P = auto()
    TYPICAL_P = auto()
    TOP_N_SIGMA = auto()
    EPSILON_CUTOFF = auto()
    ETA_CUTOFF = auto()
    XTC = auto()
    TEMPERATURE = auto()


STAGE_BITS = 4
# In the order in which `PortableSampler.truncate` applies them. Others need the feature "filters".
CORE_FILTERS = ("min_p", "top_k", "top_p")
EXTRA_FILTERS = tuple(
    name for stage in Stage if (name := stage.name.lower()) not in (*CORE_FILTERS, "temperature")
)

DEFAULT_ORDER = "vllm"
ORDERS = {
    "vllm": (
        *("temperature", "top_n_sigma", "min_p", "top_k", "top_p"),
        *("typical_p", "epsilon_cutoff", "eta_cutoff", "xtc"),
    ),
    "transformers": (
        *("temperature", "top_n_sigma", "top_k", "top_p", "min_p"),
        *("typical_p", "epsilon_cutoff", "eta_cutoff", "xtc"),
    ),
    "llama.cpp": (
        *("top_n_sigma", "top_k", "typical_p", "top_p", "min_p"),
        *("epsilon_cutoff", "eta_cutoff", "xtc", "temperature"),
    ),
}


def temperature_first(order: str) -> bool:
    """Whether the filters see the temperature. If not, it comes after them all."""
    return ORDERS[order][0] == "temperature"


def stages_of(order: str) -> tuple[Stage, ...]:
    return tuple(Stage[name.upper()] for name in ORDERS[order])


def pack_stages(stages: Iterable[Stage]) -> int:
    """As one argument for a kernel, with the first in the lowest bits."""
    return sum(stage << STAGE_BITS * place for place, stage in enumerate(stages))


def check_handled(backend: str, order: str, handled: Collection[str]) -> None:
    """Raise `BackendError` if the order has a stage that is not named in `handled`."""
    if lacking := [name for name in ORDERS[order] if name not in handled]:
        raise BackendError(
            f"{backend} has no code for {', '.join(lacking)}, in the order {order!r}"
        )
