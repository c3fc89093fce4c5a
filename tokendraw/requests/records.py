"""Turns a request into its record of an admission message, on the host and with few calls."""

import math
import struct
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..interface.admission import Word
from ..interface.config import SamplerConfig
from ..interface.limits import MAX_COUNTER, MAX_MATCH, MAX_SEQUENCE
from ..interface.params import SamplingParams, seed_words
from ..interface.state import COUNT_MASK, MAX_RAISED, SPILL, Integer, Real, Uses
from ..interface.watermark import Watermark, keys_in_use
from .fit import check_fit

_LARGEST_DRY_PENALTY = 1e37
_SETTINGS_HEAD = struct.Struct(f"3f{Word.HISTORY - 3}i")
_REQUEST_HEAD = struct.Struct(f"{len(Word) - Word.HISTORY}i")
_ROWS = struct.Struct(f"{len(Real)}f{len(Integer)}i")
_FLOAT = struct.Struct("f")
_NOTHING: Collection[float] = ()
_FIRST_ENDS = tuple(accumulate((len(Word), len(Real), len(Integer))))
# As plain integers, since an enum's members are slow to look up and to combine.
_HISTORY, _PENALTIES, _BIAS = Uses.HISTORY.value, Uses.PENALTIES.value, Uses.BIAS.value
_BANNED, _THINKING, _DRY = Uses.BANNED.value, Uses.THINKING.value, Uses.DRY.value
_WATERMARK = Uses.WATERMARK.value


class Encoded(NamedTuple):
    """The parts of a record that follow from a request's settings."""

    head: bytes
    runs: bytes
    keeps_history: bool
    penalty_window: int  # 0 without penalties


# By the id of live settings: a reference that drops the entry, what else went in, and the outcome.
_known: dict[int, tuple[object, SamplerConfig, Watermark | None, object, Encoded]] = {}


def encode_settings(
    params: SamplingParams, config: SamplerConfig, watermark: Watermark | None
) -> Encoded:
    """Raises `ValueError` unless they fit the config. Settings that come again are looked up."""
    known = _known.get(key := id(params))
    if known and known[1] is config and known[2] is watermark and known[3] == params.logit_bias:
        return known[4]
    check_fit(params, config)
    encoded = _encode(params, config, None if params.watermark is False else watermark)
    bias = params.logit_bias and dict(params.logit_bias)  # the one field that can be changed
    _known[key] = weakref.ref(params, partial(_known.pop, key)), config, watermark, bias, encoded
    return encoded


def encode_request(
    settings: Encoded,
    slot: int,
    ticket: int,
    seed: Sequence[int],
    prompt: np.ndarray,
    output: np.ndarray,
) -> bytes:
    """A whole record. The ids are contiguous int32."""
    head, runs, keeps_history, window = settings
    prompt_length = len(prompt)
    step = counted_from = prompt_length + len(output)
    history = (prompt, output) if keeps_history else ()
    last = spills = b""
    if window:
        counted_from = step - window if step > window else 0
        if window < MAX_COUNTER:
            last = _last_occurrences(prompt[counted_from:])
        if len(output) > COUNT_MASK:
            spills = _spills(output[-window:])
    end = _FIRST_ENDS[0] + len(runs) // 4 + (step if keeps_history else 0)
    ends = end, end + len(last) // 4, end + (len(last) + len(spills)) // 4
    own = _REQUEST_HEAD.pack(*ends, slot, ticket, step, *seed, prompt_length, counted_from)
    return b"".join((head, own, runs, *history, last, spills))  # type: ignore[arg-type]


def reads_history(params: SamplingParams, watermark: Watermark | None) -> bool:
    """Whether a request's draws depend on which tokens came before, and not just on how many."""
    return bool(
        _penalises(params)
        or params.dry_multiplier
        or params.logits_processor is not None
        or params.no_repeat_ngram_size
        or any(len(sequence) > 1 for sequence in params.banned_sequences)
        or params.thinking_budget is not None
        or watermark is not None
    )


def _encode(params: SamplingParams, config: SamplerConfig, watermark: Watermark | None) -> Encoded:
    uses = _HISTORY if reads_history(params, watermark) else 0
    window = params.penalty_window or MAX_COUNTER
    named, banned = params.logprob_token_ids, params.banned_token_ids
    allowed = params.allowed_token_ids or ()
    bias_ids = bias = raised = sequences = markers = breakers = dry = _NOTHING
    if _penalises(params):
        uses |= _PENALTIES
    if params.logit_bias:
        uses |= _BIAS
        bias_ids, bias = params.logit_bias, params.logit_bias.values()
        raised = [token for token, amount in params.logit_bias.items() if amount > 0]
    rewards_repeats = (
        params.repetition_penalty < 1 or params.frequency_penalty < 0 or params.presence_penalty < 0
    )
    if unlisted := rewards_repeats or len(raised) > MAX_RAISED:
        raised = ()
    if params.banned_sequences:
        banned = [*banned, *(ids[0] for ids in params.banned_sequences if len(ids) == 1)]
        sequences = _backwards([ids for ids in params.banned_sequences if len(ids) > 1])
    if params.min_tokens and params.logit_bias:  # a grammar's rule for stop ids goes by `banned`
        banned = [*banned, *(t for t, amount in params.logit_bias.items() if amount == -math.inf)]
    if banned or allowed:
        uses |= _BANNED
    stops = params.stop_token_ids if params.min_tokens else ()
    if params.thinking_budget is not None:
        uses |= _THINKING
        markers = _backwards([params.thinking_start_ids, params.thinking_end_ids])
    if params.dry_multiplier:
        uses |= _DRY
        breakers, dry = params.dry_breaker_ids, _dry_penalties(params)
    alpha, watermark_window, keys = 0.0, 0, [0, 0, 0, 0]
    if watermark is not None:
        uses |= _WATERMARK
        alpha, watermark_window = watermark.alpha or 0, watermark.max_history or MAX_COUNTER
        keys = [word for key in keys_in_use(watermark) for word in seed_words(key)]

    # A float64 quotient of float32 values rounds to their float32 quotient.
    (repetition,) = _FLOAT.unpack(_FLOAT.pack(params.repetition_penalty))
    rows = _ROWS.pack(  # in the order of `Real`, and then of `Integer`
        repetition, 1 / repetition, params.frequency_penalty, params.presence_penalty,
        params.top_n_sigma, params.typical_p, params.epsilon_cutoff, params.eta_cutoff,
        params.xtc_probability, params.xtc_threshold, alpha,
        uses, 0, window, params.dry_window or MAX_COUNTER, watermark_window,
        0, len(sequences) // MAX_SEQUENCE, -1 if unlisted else len(raised),
        params.no_repeat_ngram_size, params.min_tokens, params.thinking_budget or 0, *keys,
    )  # fmt: skip
    runs = named, bias_ids, bias, raised, allowed, banned, stops, sequences, markers, breakers, dry
    ends = list(accumulate(map(len, runs), initial=_FIRST_ENDS[2]))
    layout = f"{ends[2] - ends[0]}i{len(bias)}f{ends[10] - ends[3]}i{len(dry)}f"
    words = struct.pack(
        layout, *named, *bias_ids, *bias, *raised, *allowed, *banned, *stops,
        *sequences, *markers, *breakers, *dry,
    )  # fmt: skip
    top_k = min(params.top_k or 0, config.vocab_size)
    reported = (0 if named else -1) if params.logprobs is None else params.logprobs
    head = _SETTINGS_HEAD.pack(
        params.temperature, params.top_p, params.min_p, top_k, params.sample_index, reported,
        _FIRST_ENDS[0], _FIRST_ENDS[1], *ends,
    )  # fmt: skip
    return Encoded(head, rows + words, uses & _HISTORY != 0, window if uses & _PENALTIES else 0)


def _penalises(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )


def _last_occurrences(tokens: np.ndarray) -> bytes:
    """1 for each token that does not come again, and 0 for the others and for placeholders."""
    last = {token: place for place, token in enumerate(tokens.tolist()) if token >= 0}
    flags = np.zeros(len(tokens), np.int32)
    flags[list(last.values())] = 1
    return flags.tobytes()


def _spills(output: np.ndarray) -> bytes:
    totals = np.bincount(output)
    tokens = np.flatnonzero(totals > COUNT_MASK)
    return np.stack([tokens, totals[tokens] - SPILL], 1).astype(np.int32).tobytes()


def _backwards(sequences: Sequence[Sequence[int]]) -> list[int]:
    words: list[int] = []
    for ids in sequences:
        words += *reversed(ids), *[-1] * (MAX_SEQUENCE - len(ids))
    return words


def _dry_penalties(params: SamplingParams) -> list[float]:
    excess = np.arange(MAX_MATCH + 1) - params.dry_allowed_length
    base, multiplier = np.array([params.dry_base, params.dry_multiplier], np.float32).tolist()
    penalties = np.minimum(multiplier * base**excess, _LARGEST_DRY_PENALTY)
    return np.where(excess >= 0, penalties, 0).tolist()
