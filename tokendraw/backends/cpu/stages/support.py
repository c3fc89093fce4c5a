"""A row's exact support, one filter after another in the config's order.

It keeps the same tokens as `resolve` would, as both compare the same integer masses.
"""

import math

import numpy as np

from ....interface.orders import STAGE_BITS, Stage
from ..kernels.cutoffs import level_cutoff, prefix_cutoff, top_k_bound, top_p_limit
from ..kernels.mass import kept_mass, softmax_at
from ..kernels.records import Call, Draw, as_call, as_draw
from ..kernels.row import Cutoff
from ..simd.native import compiled, invoke

# The stages that have a branch here, or in `filters.apply_filter`.
HANDLED = (
    *("temperature", "min_p", "top_k", "top_p"),
    *("top_n_sigma", "typical_p", "epsilon_cutoff", "eta_cutoff", "xtc"),
)


def find_support(call_address: int, draw_address: int) -> int:
    call, draw = as_call(call_address), as_draw(draw_address)
    draw.has_support, draw.filter_temperature = True, 1.0
    draw.cutoff_logit, draw.cutoff_token = level_cutoff(softmax_at(draw.peak, 1.0), -np.inf)
    stages = call.order
    while stages:
        stage, stages = stages % 2**STAGE_BITS, stages >> STAGE_BITS
        row, cutoff = draw.row, Cutoff(draw.cutoff_logit, draw.cutoff_token)
        softmax = softmax_at(draw.peak, draw.filter_temperature)
        if stage == Stage.TEMPERATURE.value:
            if draw.temperature == 0:
                narrow(draw, Cutoff(draw.peak, draw.first))
                break
            draw.filter_temperature = draw.temperature
        elif stage == Stage.MIN_P.value and draw.min_p > 0:
            narrow(draw, level_cutoff(softmax, math.log(draw.min_p)))
        elif stage == Stage.TOP_K.value and 0 < draw.top_k < row.vocab_size:
            cutoff = top_k_bound(row, cutoff, draw.peak, draw.top_k)
            narrow(draw, prefix_cutoff(row, softmax, cutoff, draw.top_k, np.bool_(False)))
        elif stage == Stage.TOP_P.value and draw.top_p < 1:
            limit = top_p_limit(kept_mass(row, softmax, cutoff), draw.top_p)
            narrow(draw, prefix_cutoff(row, softmax, cutoff, limit, np.bool_(True)))
        elif draw.extra_filters >> stage & 1:
            draw.filter_stage = stage
            invoke(call.stages.extra_filter, call, draw)
    return 0


@compiled
def narrow(draw: Draw, cutoff: Cutoff) -> None:
    """Keep only the tokens that `cutoff` keeps too."""
    if cutoff.logit > draw.cutoff_logit:
        draw.cutoff_logit, draw.cutoff_token = cutoff
    elif cutoff.logit == draw.cutoff_logit:
        draw.cutoff_token = min(draw.cutoff_token, cutoff.token)


@compiled
def support(call: Call, draw: Draw) -> Cutoff:
    """The cut-off on `draw.row`, which is found at the first request."""
    if not draw.has_support:
        invoke(call.stages.support, call, draw)
    return Cutoff(draw.cutoff_logit, draw.cutoff_token)
