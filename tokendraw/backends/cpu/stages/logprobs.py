"""A row's logprobs, in the config's mode."""

import numpy as np

from ....interface.features import LOGPROBS_SOURCES
from ....interface.limits import GROUP
from ..kernels.cutoffs import level_cutoff, prefix_cutoff, top_k_bound
from ..kernels.mass import Softmax, level, softmax_at
from ..kernels.records import Logprobs, Row, as_call, as_draw
from ..kernels.row import Cutoff, kept, live_groups, nth_tie, open_group, peak_logit
from ..simd.native import Pointer, address_of, advance, inlined
from ..simd.predicates import count, true_lanes
from .lookup import kept_logit
from .moments import moments
from .support import support

_RAW, _PROCESSED = LOGPROBS_SOURCES.index("raw"), LOGPROBS_SOURCES.index("processed")


def write_logprobs(call_address: int, draw_address: int) -> int:
    call, draw = as_call(call_address), as_draw(draw_address)
    out, index = call.logprobs, draw.index
    blank_logprobs(out, index)
    if not draw.drawn or (out.mode == _RAW and draw.raw_has_nan):
        return 0
    wanted = out.wanted[draw.slot] if address_of(out.wanted) else out.top_width
    if wanted < 0:
        return 0
    row, temperature = (draw.raw, 1.0) if out.mode == _RAW else (draw.unfiltered, draw.temperature)
    filtered = out.mode == _PROCESSED
    if out.as_vllm and temperature == 0:
        temperature, filtered = 1.0, False
    if filtered:
        cutoff = support(call, draw)
        row = draw.row
    peak = peak_logit(row)
    if peak == -np.inf:
        return 0
    softmax = softmax_at(peak, temperature or 1.0)
    if temperature == 0:
        cutoff = Cutoff(peak, nth_tie(row, peak, np.int64(1)))
    elif not filtered:
        cutoff = level_cutoff(softmax, -np.inf)
    log_total, entropy = moments(row, softmax, cutoff)

    logit = kept_logit(row, cutoff, draw.token)
    out.chosen[index] = _score(out, softmax, logit, log_total)
    if logit > -np.inf:
        last_tie = cutoff.token if logit == cutoff.logit else row.vocab_size
        out.rank[index] = kept_count(row, Cutoff(logit, last_tie if out.as_vllm else draw.token))
    if address_of(out.entropy):
        out.entropy[index] = entropy
    for place in range(out.named_width if address_of(out.named_ids) else 0):
        token = int(np.int64(out.named_ids[draw.slot * out.named_width + place]))
        named = _score(out, softmax, kept_logit(row, cutoff, token), log_total)
        out.named[index * out.named_width + place] = named
    if wanted:
        top = advance(out.top, index * out.top_width)
        bound = top_k_bound(row, cutoff, peak, wanted)
        likeliest = prefix_cutoff(row, softmax, bound, wanted, np.bool_(False))
        top_ids = advance(out.top_ids, index * out.top_width)
        for place in range(_list_in_order(row, likeliest, wanted, top, top_ids)):
            top[place] = _score(out, softmax, top[place], log_total)
    return 0


@inlined
def _score(out: Logprobs, softmax: Softmax, logit: np.float32, log_total: float) -> float:
    """A logprob, or a scaled logit. Beside +inf, that counts from the peak."""
    if not out.logits:
        return level(softmax, logit) - log_total
    if softmax.peak == np.inf:
        return level(softmax, logit)
    return float(np.float64(logit)) / softmax.temperature


@inlined
def blank_logprobs(out: Logprobs, index: int) -> None:
    out.chosen[index], out.rank[index] = np.nan, 0
    if address_of(out.entropy):
        out.entropy[index] = np.nan
    for place in range(index * out.top_width, (index + 1) * out.top_width):
        out.top_ids[place], out.top[place] = -1, -np.inf
    for place in range(index * out.named_width, (index + 1) * out.named_width):
        out.named[place] = -np.inf


@inlined
def kept_count(row: Row, cutoff: Cutoff) -> int:
    total = 0
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(live_groups(row, cutoff, block)):
            total += count(kept(cutoff, open_group(row, block + offset), block + offset))
    return total


@inlined
def _list_in_order(row: Row, cutoff: Cutoff, room: int, logits: Pointer, ids: Pointer) -> int:
    """Insert the kept tokens into two lists, highest first, and return how many there are."""
    size = 0
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(live_groups(row, cutoff, block)):
            group = block + offset
            for lane in true_lanes(kept(cutoff, open_group(row, group), group)):
                if size == room:  # only if the CPU reads subnormals as zero, and so as ties
                    return size
                place = size
                while place and logits[place - 1] < row.opened[lane]:
                    logits[place], ids[place] = logits[place - 1], ids[place - 1]
                    place -= 1
                logits[place], ids[place] = row.opened[lane], group * GROUP + lane
                size += 1
    return size
