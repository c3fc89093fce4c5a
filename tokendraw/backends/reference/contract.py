"""The definition of a draw from edited logits. Every other backend is tested against it."""

import math

import torch
from torch import Tensor

from ...interface.noise import Purpose, noise_keys, token_noise
from ...interface.orders import CORE_FILTERS, DEFAULT_ORDER, Order, check_handled, names_of
from ...interface.result import Status
from ...interface.rows import RowSettings
from .filters import FILTERS, first_of, spare


def statuses(logits: Tensor, rows: RowSettings) -> Tensor:
    status = torch.zeros_like(rows.step)
    status.masked_fill_((logits == -math.inf).all(1, keepdim=True), Status.EMPTY)
    status.masked_fill_(logits.isnan().any(1, keepdim=True), Status.NAN)
    return status.masked_fill_(rows.invalid, Status.INVALID).masked_fill_(rows.padding, Status.OK)


def ranked(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logits in float64, highest first and lower id first among equals, and their ids."""
    values, order = (logits.float() + 0.0).sort(descending=True, stable=True)  # -0.0 + 0.0 is 0.0
    return values.double(), order


def levels_of(values: Tensor, temperature: Tensor | float) -> Tensor:
    """`(logit - max) / T`. Where the max is +inf, that is 0 at those tokens and -inf elsewhere."""
    peak = values.amax(1, keepdim=True)
    return ((values - peak) / temperature).masked_fill(values == peak, 0)


def ranked_levels(logits: Tensor, rows: RowSettings) -> tuple[Tensor, Tensor]:
    values, order = ranked(logits)
    return levels_of(values, rows.temperature), order


def support(
    values: Tensor,
    rows: RowSettings,
    reals: Tensor | None = None,
    order: Order = DEFAULT_ORDER,
    spared: Tensor | None = None,
) -> Tensor:
    """Which of the ranked `values` pass every filter: always one run of them.

    `reals` has the settings of the "filters" feature, if that is in use. `spared` is True at the
    values whose tokens XTC spares.
    """
    check_handled("reference", order, ("temperature", *FILTERS))
    extra = values if reals is None else reals.double()  # the core filters do not read it
    levels = levels_of(values, 1.0)
    kept = levels > -math.inf
    for stage in names_of(order):
        if stage == "temperature":
            levels = levels_of(values.where(kept, -math.inf), rows.temperature)
            kept = kept & (first_of(kept) | (rows.temperature > 0))
        elif stage in CORE_FILTERS or reals is not None:
            passed = FILTERS[stage](levels, kept, rows, extra)
            if stage == "xtc" and spared is not None:
                passed = spare(passed, spared)
            kept = kept & passed
    return kept


def noise(rows: RowSettings, vocab_size: int, purpose: Purpose = Purpose.DRAW) -> Tensor:
    """E(token), by id."""
    keys = noise_keys(rows.seed_low, rows.seed_high, rows.step, rows.sample_index, purpose)
    return token_noise(keys, vocab_size, torch.float64)


def race(levels: Tensor, noise: Tensor) -> Tensor:
    """The id [rows, 1] with the highest score, and the lowest among equals. Both go by id."""
    return (levels - noise.log()).argmax(1, keepdim=True)
