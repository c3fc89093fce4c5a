"""Which rows a shortlist of each rank's likeliest tokens is enough for."""

import torch
from torch import Tensor

from ...interface.config import SamplerConfig
from ...interface.features import ORDERS
from ...interface.rows import RowSettings
from ...interface.state import Real

_AFTER_TOP_K = [Real.EPSILON_CUTOFF, Real.ETA_CUTOFF, Real.XTC_PROBABILITY]


def fits_shortlist(
    config: SamplerConfig, settings: RowSettings, reals: Tensor | None, max_top_k: int
) -> Tensor:
    """bool [rows, 1]. Only top-n-sigma and min-p ever come before top-k."""
    greedy, listed = settings.temperature == 0, settings.top_k <= max_top_k
    fits = listed | greedy | (settings.top_k == config.vocab_size) & (settings.top_p == 1)
    if reals is None or "filters" not in config.features:
        return fits
    used = torch.stack([reals[:, column] > 0 for column in _AFTER_TOP_K], 1).any(1, keepdim=True)
    used |= reals[:, Real.TYPICAL_P, None] < 1
    fits &= (listed | ~used) & (reals[:, Real.TOP_N_SIGMA, None] == 0)
    return fits | greedy if ORDERS[config.order][0] == "temperature" else fits
