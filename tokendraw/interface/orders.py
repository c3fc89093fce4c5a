"""The stages between a row's edits and its draw, and the orders that they come in."""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum, auto

from .checks import shown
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

Order = str | Sequence[str]  # in a config: a name from ORDERS, or a tuple of every stage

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
# Names for lists. A config keeps the stages, since released backends know only the names above.
NAMED_LISTS = {"sglang": ("top_p", "top_k", "min_p")}


def check_order(order: Order) -> Order:
    """An order's name if `ORDERS` has it, and otherwise all its stages.

    Listed stages share out the places that they have in the default order. The others stay put.
    """
    if isinstance(order, str) and order in ORDERS:
        return order
    if isinstance(order, str):
        order = NAMED_LISTS.get(order, order)
    default = ORDERS[DEFAULT_ORDER]
    if not isinstance(order, list | tuple):
        names = (*ORDERS, *NAMED_LISTS)
        raise ValueError(
            f"order={shown(order)} is not valid; give one of {names}, or a list of stages"
        )
    for place, stage in enumerate(order):
        if not isinstance(stage, str) or stage not in default:
            raise ValueError(f"order lists {shown(stage)}, which is none of the stages {default}")
        if stage in order[:place]:
            raise ValueError(f"order lists {stage!r} twice; each stage runs once")
    listed = iter(order)
    stages = tuple(str(next(listed)) if stage in order else stage for stage in default)
    return next((name for name in ORDERS if ORDERS[name] == stages), stages)


def names_of(order: Order) -> Sequence[str]:
    return ORDERS[order] if isinstance(order, str) else order


def precedes(order: Order, stage: str, other: str) -> bool:
    names = names_of(order)
    return names.index(stage) < names.index(other)


def temperature_first(order: Order) -> bool:
    """Whether all the filters see the temperature. In the other named orders, none does."""
    return names_of(order)[0] == "temperature"


def greedy_ignores_filters(order: Order) -> bool:
    """Whether temperature 0, top-k 1 and top-p 0 act before any filter can drop the first token."""
    return all(
        precedes(order, greedy, dropping)
        for greedy in ("temperature", "top_k", "top_p")
        for dropping in ("typical_p", "xtc")
    )


def stages_of(order: Order) -> tuple[Stage, ...]:
    return tuple(Stage[name.upper()] for name in names_of(order))


def pack_stages(stages: Iterable[Stage]) -> int:
    """As one argument for a kernel, with the first in the lowest bits."""
    return sum(stage << STAGE_BITS * place for place, stage in enumerate(stages))


def check_handled(backend: str, order: Order, handled: Collection[str]) -> None:
    """Raise `BackendError` if the order has a stage that is not named in `handled`."""
    if lacking := [name for name in names_of(order) if name not in handled]:
        raise BackendError(
            f"{backend} has no code for {', '.join(lacking)}, in the order {order!r}"
        )
