"""Compiles each entry point once a process, through numba's disk cache.

There is one resolver, one reader for each dtype, and one function for each optional stage. They
call each other by address, so none depends on which others exist. All else is a run-time value.
"""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

import numba
import torch

from ...interface.config import SamplerConfig, dtype_name
from ...interface.features import EDIT_FEATURES, HISTORY_FEATURES, LOGPROBS_MODES, STATE_FEATURES
from ...interface.orders import Order, check_handled, pack_stages, stages_of
from .cache import compile_cached
from .kernels.entry import sample_rows
from .kernels.scan import FORMATS, reader_source
from .stages.accept import accept
from .stages.admit import admit
from .stages.arrivals import admit_requests
from .stages.commit import append_token, commit_entries
from .stages.constraints import constrain
from .stages.dry import find_repeats
from .stages.edits import edit, read_edited
from .stages.filters import apply_filter, read_trimmed
from .stages.logprobs import write_logprobs
from .stages.masks import write_finite_masks, write_mask
from .stages.rejection import reject_draft
from .stages.support import HANDLED, find_support
from .stages.watermark import draw_marked

_SUPPORT = frozenset({"filters", "orders", "masks", "watermark", "rejection"})

# Each variant's source, and the features that need it; None stands for every config.
_KERNELS: dict[str, tuple[Callable[..., None], Collection[str] | None]] = {
    "resolve": (sample_rows, None),
    "commit": (commit_entries, None),
    "admit_requests": (admit_requests, None),
    "accept": (accept, ["speculation"]),
    "find_masks": (write_finite_masks, ["masks"]),
}
_STAGES: dict[str, tuple[Callable[..., int], Collection[str]]] = {
    "admit": (admit, STATE_FEATURES | {"forcing", "orders", "logprobs"}),
    "edit": (edit, EDIT_FEATURES),
    "read_edited": (read_edited, EDIT_FEATURES),
    "constrain": (constrain, ["constraints"]),
    "dry": (find_repeats, ["dry"]),
    "support": (find_support, _SUPPORT),
    "extra_filter": (apply_filter, ["filters"]),
    "read_trimmed": (read_trimmed, ["filters"]),
    "watermark": (draw_marked, ["watermark"]),
    "rejection": (reject_draft, ["rejection"]),
    "logprobs": (write_logprobs, ["logprobs"]),
    "masks": (write_mask, ["masks"]),
    "append": (append_token, HISTORY_FEATURES),
}


class Reader(NamedTuple):
    """The C functions through which the resolver sees logits of one dtype."""

    scan: Any
    read: Any


def kernels_for(config: SamplerConfig) -> list[str]:
    features = set(config.features)
    return [
        name
        for name, (_, needed_by) in _KERNELS.items()
        if needed_by is None or features.intersection(needed_by)
    ]


def stages_for(config: SamplerConfig) -> list[str]:
    return list(_stages_for(tuple(config.features), config.logprobs_mode))


@cache
def _stages_for(listed: tuple[str, ...], logprobs_mode: str) -> list[str]:
    features = set(listed)
    names = [name for name, (_, needed_by) in _STAGES.items() if features.intersection(needed_by)]
    processed = LOGPROBS_MODES[logprobs_mode].source == "processed"
    if "logprobs" in names and processed and "support" not in names:
        names.append("support")
    return names


@cache
def packed_order(order: Order) -> int:
    check_handled("cpu", order, HANDLED)
    return pack_stages(stages_of(order))


@cache
def kernel(name: str) -> Callable[..., None]:
    """A function for Python to call. It releases the GIL."""
    return compile_cached(numba.njit, _KERNELS[name][0], name, nogil=True)


@cache
def stage(name: str) -> Any:
    """A C function for kernels to call."""
    return compile_cached(numba.cfunc, _STAGES[name][0], name)


@cache
def reader(dtype: torch.dtype) -> Reader:
    name = dtype_name(dtype)
    scan, read = reader_source(*FORMATS[name])
    return Reader(
        scan=compile_cached(numba.cfunc, scan, f"scan_{name}"),
        read=compile_cached(numba.cfunc, read, f"read_{name}"),
    )
