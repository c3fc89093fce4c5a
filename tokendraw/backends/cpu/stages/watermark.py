"""The race under a watermark's noise, `philox4x32-10-v1`. Scores are always float64."""

import math
from typing import NamedTuple

import numpy as np

from ....interface.limits import GROUP
from ....interface.noise import WORD, Purpose
from ....interface.prf import CONTEXT_DOMAIN, TOKEN_DOMAIN
from ....interface.state import Integer, Real, Uses
from ....interface.watermark import SCOPES
from ..kernels.mass import level, softmax_at, weights
from ..kernels.noise import philox
from ..kernels.race import SLACK
from ..kernels.records import NO_TOKEN, Call, Draw, as_call, as_draw
from ..kernels.row import Cutoff, from_ordinal, kept, live_groups, open_group, ordinal
from ..simd.lanes import convert, full, lane_numbers, load, view
from ..simd.native import address_of, compiled, inlined
from ..simd.predicates import to_bits, true_lanes
from .coin import coin
from .history import next_echo, repeat_length, token_at
from .support import support

_NO_SCOPE, _ALL = SCOPES.index("none"), SCOPES.index("all")
_WORDS = 4  # one hash serves this many tokens, so 64 lanes serve this many groups
_HASHES_PER_GROUP = GROUP // _WORDS
_LEAST_NOISE = 2.0**-24


class _Stream(NamedTuple):
    """All of a token's hash but the first counter word."""

    c1: int
    c2: int
    c3: int
    k0: int
    k1: int


def draw_marked(call_address: int, draw_address: int) -> int:
    """The row's token, or NO_TOKEN if it keeps its ordinary noise."""
    call, draw = as_call(call_address), as_draw(draw_address)
    skipped = address_of(call.watermark.skip) != 0 and call.watermark.skip[draw.index] != 0
    if skipped or not draw.uses & Uses.WATERMARK.value or draw.temperature == 0:
        return NO_TOKEN
    if _context_repeats(call, draw):
        return NO_TOKEN
    return _race(draw, support(call, draw), marked_stream(draw, call.watermark.context_width))


@inlined
def _context_repeats(call: Call, draw: Draw) -> bool:
    history, width, scope = draw.history, call.watermark.context_width, call.watermark.scope
    prompt_length = draw.integers[Integer.PROMPT_LENGTH.value]
    if scope == _NO_SCOPE or history.length - prompt_length < width:
        return scope == _ALL
    start = 0 if scope == _ALL else prompt_length
    earliest = history.length - draw.integers[Integer.WATERMARK_WINDOW.value]
    position = next_echo(history, max(start, earliest - 1))
    while position < history.length:
        if repeat_length(history, position, start, width) == width:
            return True
        position = next_echo(history, position)
    return False


@compiled
def _context_word(draw: Draw, width: int, place: int) -> int:
    if place >= width:
        return WORD - place % _WORDS
    position = draw.history.length - width + place
    in_output = position >= draw.integers[Integer.PROMPT_LENGTH.value]
    return token_at(draw.history, position) if in_output else WORD


@inlined
def marked_stream(draw: Draw, width: int) -> _Stream:
    second = coin(draw, Purpose.WATERMARK_KEY.value) < draw.reals[Real.WATERMARK_ALPHA.value]
    column = Integer.KEY_B_LOW.value if second else Integer.KEY_A_LOW.value
    low, high = draw.integers[column] & WORD, draw.integers[column + 1] & WORD
    s0, s1, s2, s3 = CONTEXT_DOMAIN, width, 0, 0
    for start in range(0, width, _WORDS):
        s0, s1, s2, s3 = philox(
            s0 ^ _context_word(draw, width, start),
            s1 ^ _context_word(draw, width, start + 1),
            s2 ^ _context_word(draw, width, start + 2),
            s3 ^ _context_word(draw, width, start + 3),
            low ^ start,
            high,
        )
    return _Stream(s0, s1, s2, low ^ s3, high ^ TOKEN_DOMAIN)


@compiled
def marked_noise(stream: _Stream, token: int) -> float:
    c1, c2, c3, k0, k1 = stream
    word = philox(token // _WORDS, c1, c2, c3, k0, k1)[token % _WORDS]
    above = np.float32(((word >> 8) + 1) * 2.0**-24)
    return -math.log(np.float64(from_ordinal(ordinal(above) - 1)))


@compiled
def _sieve(stream: _Stream, first_group: int, most_noise: float) -> int:
    """A bit for each hash in four groups, set if one of its tokens may have so little noise."""
    counters = view(convert(lane_numbers(), np.int64), np.uint64) + first_group * _HASHES_PER_GROUP
    c1, c2, c3 = full(stream.c1, np.uint64), full(stream.c2, np.uint64), full(stream.c3, np.uint64)
    a, b, c, d = philox(counters, c1, c2, c3, stream.k0, stream.k1)
    least = max(0, int((1 - min(most_noise, 1.0)) * 2.0**32) - 2**9)  # -log u >= 1 - u
    return to_bits((a >= least) | (b >= least) | (c >= least) | (d >= least))


@inlined
def _race(draw: Draw, cutoff: Cutoff, stream: _Stream) -> int:
    """Dense parts of the support are sieved 256 tokens at a time. Elsewhere, and under a top-k
    that leaves under a token a group, kept tokens are hashed one by one."""
    row, softmax = draw.row, softmax_at(draw.peak, draw.temperature)
    winner, best = draw.first, -math.log(marked_noise(stream, draw.first))
    bar, may_sieve = math.exp(best) * SLACK, not 0 < draw.top_k < row.groups
    for block in range(0, row.groups, GROUP):
        hopeful = weights(softmax, load(row.maxima, block)) >= _LEAST_NOISE * bar
        groups = to_bits(hopeful & live_groups(row, cutoff, block))
        for start in range(block, min(block + GROUP, row.groups), _WORDS):
            live, hashes = groups >> (start - block) & 2**_WORDS - 1, -1
            if may_sieve and live:
                maxima = row.maxima
                top = max(maxima[start], maxima[start + 1], maxima[start + 2], maxima[start + 3])
                hashes = _sieve(stream, start, math.exp(level(softmax, top)) / bar)
            for offset in range(_WORDS):
                passed = hashes >> offset * _HASHES_PER_GROUP & 2**_HASHES_PER_GROUP - 1
                if not (live >> offset & 1 and passed):
                    continue
                group = start + offset
                logits = open_group(row, group)
                sieved = (full(passed, np.int32) >> (lane_numbers() >> 2)) & 1 > 0
                rivals = weights(softmax, logits) >= _LEAST_NOISE * bar
                for lane in true_lanes(rivals & sieved & kept(cutoff, logits, group)):
                    token = group * GROUP + lane
                    score = level(softmax, row.opened[lane]) - math.log(marked_noise(stream, token))
                    if score > best or (score == best and token < winner):
                        winner, best, bar = token, score, math.exp(score) * SLACK
    return winner
