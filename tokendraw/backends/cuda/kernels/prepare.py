"""The kernel that reads a row's history ahead of the draw: bans, forcing, DRY and the watermark."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ....interface import prf
from .base.arguments import FORCED, GRAMMAR, SKIP, FeatureBuffers, Int, OptionalInputs, Rows, State
from .base.constants import (
    GROUP,
    INTEGER,
    MAX_BREAKER_SEQUENCES,
    MAX_CLOSING,
    MAX_MATCH,
    MAX_SEQUENCE,
    PREPARED,
    PURPOSE,
    REAL,
    USES,
)
from .base.primitives import false, i32, tokens_of
from .rows.history import History, load_history, token_at
from .rows.noise import coin
from .rows.settings import Settings, load_settings
from .rows.watermark import philox

_BLOCK = tl.constexpr(2048)
_CONTEXT_DOMAIN = tl.constexpr(prf.CONTEXT_DOMAIN)
_TOKEN_DOMAIN = tl.constexpr(prf.TOKEN_DOMAIN)


class Contexts(NamedTuple):
    width: Int
    deduplicated: Int
    with_prompt: Int


class Repeats(NamedTuple):
    """What each feature looks for in the history: how long a repeat, and from where."""

    ngram: tl.tensor  # 0 for off, as in the next two
    dry: tl.tensor
    dry_start: tl.tensor
    context: tl.tensor
    context_start: tl.tensor


@triton.jit
def prepare_kernel(
    rows: Rows,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    contexts: Contexts,
    SPEC: tl.constexpr,
) -> None:
    if SPEC.hopper:
        gdc_wait()
        gdc_launch_dependents()
    index = tl.program_id(0).to(tl.int64)
    settings = load_settings(index, rows, state, SPEC)
    history = load_history(index, settings, rows.vocab, state, optional, SPEC)
    prepared, groups = buffers.prepared + index * PREPARED.COUNT, tl.cdiv(rows.vocab, GROUP)
    bans = buffers.bans.to(tl.pointer_type(tl.int32)) + index * groups * 2
    integers = state.integers + settings.slot * INTEGER.COUNT
    ngram, dry, dry_start, context, context_start = i32(0), i32(0), i32(0), i32(0), i32(0)

    if SPEC.bans:
        if SPEC.constraints:
            ngram = tl.load(integers + INTEGER.NGRAM_SIZE, settings.valid, 0)
        tl.store(
            prepared + PREPARED.BANS,
            _write_bans(index, bans, settings, history, ngram, state, optional, SPEC),
        )
        forced = tl.load(optional.forced + index, (optional.given & FORCED) != 0, -1).to(tl.int32)
        if SPEC.constraints and (forced < 0) & ((settings.uses & USES.THINKING) != 0):
            budget = tl.load(integers + INTEGER.THINKING_BUDGET)
            forced = _forced_by_budget(history, settings, budget, state, SPEC)
        tl.store(prepared + PREPARED.FORCED, forced)
    if SPEC.dry and (settings.uses & USES.DRY) != 0:
        _clear_dry(
            buffers.dry_flags + index * groups, buffers.dry_amounts + index * groups * GROUP, groups
        )
        back = tl.arange(0, MAX_MATCH)
        latest = token_at(history, history.length - 1 - back, SPEC)
        dry = tl.min(
            tl.where((latest < 0) | _is_breaker(latest, settings, groups, state), back, MAX_MATCH),
            0,
        )
        if SPEC.dry_sequences and (settings.uses & USES.BREAKER_SEQUENCES) != 0:
            dry = tl.minimum(dry, _since_breaker_sequences(history, settings, state, SPEC))
        dry_start = tl.maximum(history.length - tl.load(integers + INTEGER.DRY_WINDOW), 0)
    watermarked = false()
    if SPEC.watermark:
        skipped = tl.load(optional.skip + index, (optional.given & SKIP) != 0, 0) != 0
        prompt_length = tl.load(integers + INTEGER.PROMPT_LENGTH)
        padded = history.length - prompt_length < contexts.width
        watermarked = (
            ((settings.uses & USES.WATERMARK) != 0)
            & ~skipped
            & ~(padded & (contexts.with_prompt != 0))
        )
        context = tl.where(watermarked & ~padded & (contexts.deduplicated != 0), contexts.width, 0)
        context_start = tl.maximum(
            tl.where(contexts.with_prompt != 0, 0, prompt_length) + contexts.width,
            history.length - tl.load(integers + INTEGER.WATERMARK_WINDOW),
        )
        if watermarked:
            _write_watermark(
                prepared + PREPARED.WATERMARK_KEYS,
                settings,
                history,
                prompt_length,
                contexts.width,
                state,
                SPEC,
            )

    if SPEC.history:
        repeats = Repeats(ngram, dry, dry_start, context, context_start)
        watermarked &= ~_follow_repeats(
            index, bans, settings, history, repeats, state, buffers, SPEC
        )
    if SPEC.constraints and settings.valid & ((optional.given & GRAMMAR) != 0):
        _hold_stops(index, bans, settings, rows.vocab, state, optional)
    if SPEC.watermark:
        tl.store(prepared + PREPARED.WATERMARKED, watermarked.to(tl.int32))


@triton.jit
def _write_bans(
    index: tl.tensor,
    bans: tl.tensor,
    settings: Settings,
    history: History,
    ngram: tl.tensor,
    state: State,
    optional: OptionalInputs,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Join the grammar, the request's own bans and its sequences. Returns whether there are any."""
    words, sequences = tl.cdiv(history.vocab, GROUP) * 2, i32(0)
    in_grammar = tl.where(
        (optional.given & GRAMMAR) != 0, tl.minimum(optional.grammar_words, words), 0
    )
    in_banned, in_stops = i32(0), i32(0)
    if SPEC.constraints and settings.valid:
        integers = state.integers + settings.slot * INTEGER.COUNT
        in_banned = tl.where((settings.uses & USES.BANNED) != 0, words, 0)
        in_stops = tl.where(_is_too_short(settings, state), words, 0)
        sequences = tl.load(integers + INTEGER.SEQUENCES)
    stops_now = tl.where(in_grammar > 0, 0, in_stops)  # or else see `_hold_stops`
    any_bans = (in_grammar | in_banned | in_stops | sequences | ngram) != 0
    for start in range(0, tl.where(any_bans, words, 0), _BLOCK):
        word = start + tl.arange(0, _BLOCK)
        banned = ~tl.load(
            optional.grammar + index * optional.grammar_words + word, word < in_grammar, -1
        )
        if SPEC.constraints:
            banned |= tl.load(state.banned + settings.slot * words + word, word < in_banned, 0)
            banned |= tl.load(state.stops + settings.slot * words + word, word < stops_now, 0)
        tl.store(bans + word, banned, word < words)
    tl.debug_barrier()

    if SPEC.constraints:
        back = tl.arange(0, MAX_SEQUENCE)
        latest = token_at(history, history.length - back, SPEC)
        for start in range(0, sequences, 64):
            entry = start + tl.arange(0, 64)
            stored = state.sequences + (settings.slot * state.max_sequences + entry) * MAX_SEQUENCE
            ids = tl.load(stored[:, None] + back[None, :], (entry < sequences)[:, None], -1)
            differs = (ids != latest[None, :]) & (ids >= 0) & (back > 0)[None, :]
            last = tl.load(stored, entry < sequences, -1)
            _ban(bans, last, (tl.max(differs.to(tl.int32), 1) == 0) & (last >= 0))
    return any_bans.to(tl.int32)


@triton.jit
def _is_too_short(settings: Settings, state: State) -> tl.tensor:
    integers = state.integers + settings.slot * INTEGER.COUNT
    generated = tl.maximum(settings.step - tl.load(integers + INTEGER.PROMPT_LENGTH), 0)
    return generated < tl.load(integers + INTEGER.MIN_TOKENS)


@triton.jit
def _hold_stops(
    index: tl.tensor,
    bans: tl.tensor,
    settings: Settings,
    vocab: tl.tensor,
    state: State,
    optional: OptionalInputs,
) -> None:
    """Add the stop ids to all the other bans, unless a grammar has left nothing else."""
    if _is_too_short(settings, state):
        words = tl.cdiv(vocab, 32)
        stops = state.stops + settings.slot * tl.cdiv(vocab, GROUP) * 2
        grammar = optional.grammar + index * optional.grammar_words
        left, restricted = i32(0), i32(0)
        tl.debug_barrier()
        for start in range(0, words, _BLOCK):
            word = start + tl.arange(0, _BLOCK)
            inside = tl.where(word < vocab >> 5, -1, ~((i32(0) - 1) << (vocab & 31)))
            banned = tl.load(bans + word, word < words, -1, volatile=True)  # atomics wrote some
            banned |= tl.load(stops + word, word < words, -1)
            left |= tl.max(((~banned & inside) != 0).to(tl.int32), 0)
            refused = ~tl.load(grammar + word, word < words, -1) & inside
            restricted |= tl.max((refused != 0).to(tl.int32), 0)
        for start in range(0, tl.where((left != 0) | (restricted == 0), words, 0), _BLOCK):
            word = start + tl.arange(0, _BLOCK)
            stop_bits = tl.load(stops + word, word < words, 0)
            tl.atomic_or(bans + word, stop_bits, stop_bits != 0, sem="relaxed")


@triton.jit
def _ban(bans: tl.tensor, token: tl.tensor, banned: tl.tensor) -> None:
    tl.atomic_or(
        bans + (token >> 5), (tl.zeros_like(token) + 1) << (token & 31), banned, sem="relaxed"
    )


@triton.jit
def _is_breaker(token: tl.tensor, settings: Settings, groups: tl.tensor, state: State) -> tl.tensor:
    word = tl.load(state.breakers + settings.slot * groups * 2 + (token >> 5), token >= 0, 0)
    return (word >> (token & 31)) & 1 != 0


@triton.jit
def _since_breaker_sequences(
    history: History, settings: Settings, state: State, SPEC: tl.constexpr
) -> tl.tensor:
    """How many tokens follow the latest one. All are tried at every age, from their ends back."""
    entry, age = tl.arange(0, MAX_BREAKER_SEQUENCES), tl.arange(0, MAX_MATCH)
    stored = (
        state.breaker_sequences + (settings.slot * MAX_BREAKER_SEQUENCES + entry) * MAX_SEQUENCE
    )
    filled = entry < tl.min(tl.where(tl.load(stored) < 0, entry, MAX_BREAKER_SEQUENCES), 0)
    since = tl.where(filled[:, None], age[None, :], MAX_MATCH)
    back, matching = i32(0), i32(1) != 0
    while matching:
        due = tl.load(stored + back)[:, None]
        token = token_at(history, history.length - 1 - back - age, SPEC)[None, :]
        since = tl.where((due < 0) | (due == token), since, MAX_MATCH)
        back += 1
        unfinished = tl.min(tl.where(due < 0, MAX_MATCH, since)) < MAX_MATCH
        matching = unfinished & (back < MAX_SEQUENCE)
    return tl.min(since)


@triton.jit
def _clear_dry(dry_flags: tl.tensor, dry_amounts: tl.tensor, groups: tl.tensor) -> None:
    """Zero what this row's last use of DRY left."""
    for start in range(0, groups, 256):
        group = start + tl.arange(0, 256)
        used = tl.load(dry_flags + group, group < groups, 0) != 0
        tl.store(dry_amounts + tokens_of(group), 0.0, used[:, None])
        tl.debug_barrier()
        tl.store(dry_flags + group, 0, used)
    tl.debug_barrier()


@triton.jit
def _follow_repeats(
    index: tl.tensor,
    bans: tl.tensor,
    settings: Settings,
    history: History,
    repeats: Repeats,
    state: State,
    buffers: FeatureBuffers,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Find how far the tokens before each position end as the history does, and act on that.

    Returns whether the watermark's context has come before.
    """
    longest = tl.maximum(tl.maximum(repeats.ngram - 1, repeats.dry), repeats.context)
    first = tl.where(repeats.context > 0, repeats.context_start, history.length)
    first = tl.where(repeats.dry > 0, tl.minimum(first, repeats.dry_start), first)
    groups, repeated = tl.cdiv(history.vocab, GROUP), i32(0)
    for start in range(tl.where(repeats.ngram > 0, 0, first), history.length, _BLOCK):
        position = start + tl.arange(0, _BLOCK)
        token = token_at(history, position, SPEC)
        length, back, matching = tl.where(position < history.length, 0, -1), i32(0), longest > 0
        while matching:
            due = token_at(history, history.length - 1 - back, SPEC)
            same = (token_at(history, position - 1 - back, SPEC) == due) & (due >= 0)
            length += ((length == back) & same).to(tl.int32)
            back += 1
            matching = (tl.max(length, 0) == back) & (back < longest)
        if SPEC.constraints and repeats.ngram > 0:
            _ban(bans, token, (length >= repeats.ngram - 1) & (token >= 0))
        if SPEC.dry and repeats.dry > 0:
            extent = tl.minimum(tl.minimum(length, repeats.dry), position - repeats.dry_start)
            penalty = tl.load(
                state.dry_penalties + settings.slot * (MAX_MATCH + 1) + extent,
                (extent > 0) & (token >= 0),
                0.0,
            )
            dry_flags = (penalty > 0) & ~_is_breaker(
                tl.where(penalty > 0, token, -1), settings, groups, state
            )
            # Positive floats are ordered as their bits are.
            dry_amounts = buffers.dry_amounts.to(tl.pointer_type(tl.int32)) + index * groups * GROUP
            tl.atomic_max(
                dry_amounts + token, penalty.to(tl.int32, bitcast=True), dry_flags, sem="relaxed"
            )
            tl.store(buffers.dry_flags + index * groups + (token >> 6), 1, dry_flags)
        if SPEC.watermark and repeats.context > 0:
            again = (length >= repeats.context) & (position >= repeats.context_start)
            repeated |= tl.max(again.to(tl.int32), 0)
    return repeated != 0


@triton.jit
def _last_place(
    history: History, marker: tl.tensor, size: tl.tensor, start: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """The last position in one block at which the marker begins, or -1."""
    position = start + tl.arange(0, _BLOCK)
    found = position >= 0
    for back in range(size):
        found &= token_at(history, position + size - 1 - back, SPEC) == tl.load(marker + back)
    return tl.max(tl.where(found, position, -1), 0)


@triton.jit
def _stored_length(backwards: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum((tl.load(backwards + tl.arange(0, WIDTH)) >= 0).to(tl.int32), 0)


@triton.jit
def _forced_by_budget(
    history: History, settings: Settings, budget: tl.tensor, state: State, SPEC: tl.constexpr
) -> tl.tensor:
    opening = state.markers + settings.slot * 2 * MAX_SEQUENCE
    end = opening + MAX_SEQUENCE
    opening_size = _stored_length(opening, MAX_SEQUENCE)
    end_size = _stored_length(end, MAX_SEQUENCE)
    opened, closed, start = i32(-1), i32(-1), history.length
    while (start > 0) & (opened < 0) & (closed < 0):
        start -= _BLOCK
        opened = _last_place(history, opening, opening_size, start, SPEC)
        closed = _last_place(history, end, end_size, start, SPEC)
    forced = i32(-1)
    if (opened > closed) & (history.length - opened - opening_size >= budget):
        if SPEC.thinking_message and (settings.uses & USES.CLOSING) != 0:
            closing = state.closing + settings.slot * MAX_CLOSING
            forced = _next_token(history, closing, MAX_CLOSING, SPEC)
        else:
            forced = _next_token(history, end, MAX_SEQUENCE, SPEC)
    return forced


@triton.jit
def _next_token(
    history: History, backwards: tl.tensor, WIDTH: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The token of a stored sequence that follows the longest part already written."""
    size, place, token = _stored_length(backwards, WIDTH), tl.arange(0, WIDTH), i32(-1)
    latest = token_at(history, history.length - 1 - place, SPEC)
    for done in range(size):
        written = tl.load(backwards + size - done + place, place < done, 0)
        if tl.max(((written != latest) & (place < done)).to(tl.int32), 0) == 0:
            token = tl.load(backwards + size - 1 - done)
    return token


@triton.jit
def _write_watermark(
    words: tl.tensor,
    settings: Settings,
    history: History,
    prompt_length: tl.tensor,
    width: tl.tensor,
    state: State,
    SPEC: tl.constexpr,
) -> None:
    """Choose the key, and absorb the context into the words of a `watermark.WatermarkKeys`."""
    alpha = tl.load(state.reals + settings.slot * REAL.COUNT + REAL.WATERMARK_ALPHA)
    column = tl.where(
        coin(settings, PURPOSE.WATERMARK_KEY) < alpha, INTEGER.KEY_B_LOW, INTEGER.KEY_A_LOW
    )
    key = state.integers + settings.slot * INTEGER.COUNT + column
    low, high = tl.load(key), tl.load(key + 1)
    s0, s1, s2, s3 = i32(_CONTEXT_DOMAIN), i32(0) + width, i32(0), i32(0)
    for start in range(0, width, 4):
        position = history.length - width + start
        w0, w1, w2, w3 = philox(
            s0 ^ _context_word(history, position, 0, prompt_length, SPEC),
            s1 ^ _context_word(history, position, 1, prompt_length, SPEC),
            s2 ^ _context_word(history, position, 2, prompt_length, SPEC),
            s3 ^ _context_word(history, position, 3, prompt_length, SPEC),
            low ^ start,
            high,
        )
        s0, s1, s2, s3 = w0.to(tl.int32), w1.to(tl.int32), w2.to(tl.int32), w3.to(tl.int32)
    tl.store(words, s0)
    tl.store(words + 1, s1)
    tl.store(words + 2, s2)
    tl.store(words + 3, low ^ s3)
    tl.store(words + 4, high ^ _TOKEN_DOMAIN)


@triton.jit
def _context_word(
    history: History,
    start: tl.tensor,
    offset: tl.constexpr,
    prompt_length: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    position = start + offset
    token = tl.where(position < prompt_length, -1, token_at(history, position, SPEC))
    return tl.where(position < history.length, token, -1 - offset)
