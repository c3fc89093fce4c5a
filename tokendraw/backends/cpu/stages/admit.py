"""Checks a row's optional settings, and looks up its request."""

from ....interface.noise import Purpose
from ....interface.orders import DEFAULT_ORDER, STAGE_BITS, Stage, pack_stages, stages_of
from ....interface.state import Integer, Real, Uses
from ..kernels.records import Call, Draw, as_call, as_draw
from ..simd.native import address_of, advance, inlined
from .coin import coin

_REALS, _INTEGERS = len(Real), len(Integer)
_DEFAULT_ORDER = pack_stages(stages_of(DEFAULT_ORDER))


def admit(call_address: int, draw_address: int) -> int:
    """Return 0 if the row is invalid."""
    call, draw = as_call(call_address), as_draw(draw_address)
    state, logprobs = call.state, call.logprobs
    if address_of(call.forced) and not -1 <= call.forced[draw.index] < draw.raw.vocab_size:
        return 0
    if address_of(logprobs.wanted) and not -1 <= logprobs.wanted[draw.slot] <= logprobs.top_width:
        return 0
    draw.uses = 0
    if address_of(state.reals):
        draw.reals = advance(state.reals, draw.slot * _REALS)
        draw.integers = advance(state.integers, draw.slot * _INTEGERS)
        draw.uses = draw.integers[Integer.USES.value]
    if draw.uses & Uses.HISTORY.value:
        if draw.step > state.max_history:
            return 0
        _find_history(call, draw)
    draw.extra_filters = _extra_filters(draw) if call.stages.extra_filter else 0
    draw.needs_support, draw.top_p_first = draw.extra_filters != 0, False
    if call.order != _DEFAULT_ORDER and draw.temperature != 0:
        _follow_order(call, draw)
    return 1


@inlined
def _find_history(call: Call, draw: Draw) -> None:
    history, drafts = draw.history, call.drafts
    history.tokens = advance(call.state.history, draw.slot * (call.state.max_history + 1))
    history.committed = history.length = draw.step
    history.vocab_size = draw.raw.vocab_size
    if address_of(drafts.tokens):
        owner = min(max(drafts.owners[draw.index], 0), drafts.requests - 1)
        history.tentative = advance(drafts.tokens, owner * drafts.width)
        history.committed -= min(max(drafts.depths[draw.index], 0), drafts.width, draw.step)


@inlined
def _extra_filters(draw: Draw) -> int:
    reals = draw.reals
    chance = reals[Real.XTC_PROBABILITY.value]
    return (
        int(reals[Real.TOP_N_SIGMA.value] > 0) << Stage.TOP_N_SIGMA.value
        | int(reals[Real.TYPICAL_P.value] < 1) << Stage.TYPICAL_P.value
        | int(reals[Real.EPSILON_CUTOFF.value] > 0) << Stage.EPSILON_CUTOFF.value
        | int(reals[Real.ETA_CUTOFF.value] > 0) << Stage.ETA_CUTOFF.value
        | int(coin(draw, Purpose.XTC_COIN.value) < chance) << Stage.XTC.value
    )


@inlined
def _follow_order(call: Call, draw: Draw) -> None:
    """`resolve` takes temperature first, and top-p either before min-p and top-k or after both."""
    stages, scaled = call.order, draw.temperature == 1
    past_top_p, before, after = False, False, False
    while stages:
        stage, stages = stages % 2**STAGE_BITS, stages >> STAGE_BITS
        min_p = (stage == Stage.MIN_P.value) & (draw.min_p > 0)
        top_k = (stage == Stage.TOP_K.value) & (draw.top_k > 0)
        top_p = (stage == Stage.TOP_P.value) & (draw.top_p < 1)
        scaled |= stage == Stage.TEMPERATURE.value
        if (min_p or top_p) and not scaled:
            draw.needs_support = True
        if min_p or top_k:
            before, after = before or not past_top_p, past_top_p
        past_top_p |= top_p
    draw.top_p_first = after
    if before and after:
        draw.needs_support = True
