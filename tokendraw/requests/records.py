"""Turns a request into its record of an admission message, on the host and with few calls."""

import math
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..interface.admission import Word
from ..interface.config import SamplerConfig
from ..interface.limits import (
    MAX_BREAKER_SEQUENCES,
    MAX_CLOSING,
    MAX_COUNTER,
    MAX_MATCH,
    MAX_SEQUENCE,
    MAX_SPARED,
)
from ..interface.params import COLUMNS, DEFAULTS, SETTINGS, SamplingParams, seed_words
from ..interface.state import COUNT_MASK, MAX_RAISED, SPILL, Integer, Real, Uses
from ..interface.watermark import Watermark, keys_in_use
from .fit import check_fit
from .seeds import FreshSeeds

_LARGEST_DRY_PENALTY = 1e37
_MOST_KNOWN, _LONGEST_KNOWN = 256, 2048  # an encoder's entries, and the words in one
_OWN = ("temperature", "top_p", "min_p", "top_k", "sample_index", "seed", "logit_bias")
_shared_settings = itemgetter(*(SETTINGS.keys() - {*_OWN, "logits_processor"}))
_ENDS = struct.Struct(f"{Word.BIAS_IDS}i")
_OWN_HEAD = struct.Struct("6i3f10i")
_ROWS = struct.Struct(f"{len(Real)}f{len(Integer)}i")
_SETTING_IN = {column: name for name, column in COLUMNS.items()}
_by_column = itemgetter(*(_SETTING_IN.get(c.name, c.name) for c in (*Real, *Integer)))
_penalties = itemgetter(*(n for n, s in SETTINGS.items() if "penalties" in (s.feature, s.extends)))
_NO_PENALTIES = _penalties(DEFAULTS)
_FLOAT = struct.Struct("f")
_NOTHING: Sequence[Any] = ()
_NO_IDS = np.zeros(0, np.int32)
_FIRST_ENDS = tuple(accumulate((len(Word), len(Real), len(Integer))))
# As plain integers, since an enum's members are slow to look up and to combine.
_HISTORY, _PENALTIES, _BIAS = Uses.HISTORY.value, Uses.PENALTIES.value, Uses.BIAS.value
_BANNED, _THINKING, _DRY = Uses.BANNED.value, Uses.THINKING.value, Uses.DRY.value
_WATERMARK, _CLOSING = Uses.WATERMARK.value, Uses.CLOSING.value
_BREAKER_SEQUENCES, _SPARED = Uses.BREAKER_SEQUENCES.value, Uses.SPARED.value


class _Shared(NamedTuple):
    """The parts of a record that follow from the settings that `_shared_settings` gives."""

    ends: bytes
    runs: bytes
    end: int
    logprobs: int
    keeps_history: bool
    penalty_window: int  # 0 without penalties


class Encoder:
    """Requests differ mostly in a few settings, so what follows from the others is looked up."""

    def __init__(self, config: SamplerConfig, watermark: Watermark | None) -> None:
        self._watermark, self._config = watermark, config
        self._known: dict[tuple, _Shared] = {}
        self._seeds = FreshSeeds()

    def encode(
        self,
        params: SamplingParams,
        prompt: np.ndarray,
        output: np.ndarray,
        place: Callable[[], tuple[int, int]],
    ) -> tuple[int, int, bytes]:
        """A slot and a ticket, which `place` gives once the request fits, and the record.

        The ids are contiguous int32. Raises `ValueError` unless the request fits the config.
        """
        if not isinstance(params, SamplingParams):
            check_fit(params, self._config)
        values, config = params.__dict__, self._config
        bias_words, biases, raised, bans = b"", 0, 0, _NOTHING
        if bias := values["logit_bias"]:
            biases, amounts = len(bias), bias.values()
            try:
                bias_words = struct.pack(f"{biases}I{biases}f", *bias, *amounts)
            except (struct.error, OverflowError):
                raise ValueError("logit_bias was changed, and is no longer valid") from None
            if max(bias) >= config.vocab_size:
                check_fit(params, config)
            ids = [token for token in bias if bias[token] > 0] if max(amounts) > 0 else _NOTHING
            raised = len(ids) if len(ids) <= MAX_RAISED else -1
            if raised > 0:
                bias_words += struct.pack(f"{raised}i", *ids)
            if values["min_tokens"]:  # the rule for a grammar's stop ids goes by `banned`
                bans = tuple(token for token in bias if bias[token] == -math.inf)
        key = _shared_settings(values), values["logits_processor"] is None, not bias, raised, bans
        shared = self._known.get(key) or self._learn(key, params, raised, bans)
        ends, runs, end, logprobs, keeps_history, window = shared

        prompt_length = len(prompt)
        step = counted_from = prompt_length + len(output)
        if not keeps_history:
            prompt = output = _NO_IDS
        elif step > config.max_history:
            raise ValueError(
                f"the request has {step} tokens and settings that look at them, "
                f"but max_history={config.max_history}"
            )
        last = spills = b""
        if window:
            counted_from = step - window if step > window else 0
            if window < MAX_COUNTER:
                last = _last_occurrences(prompt[counted_from:])
            if step - prompt_length > COUNT_MASK:
                spills = _spills(output[-window:])
        slot, ticket = place()
        low, high = self._seeds.draw() if values["seed"] is None else seed_words(values["seed"])
        raised_end = end + len(bias_words) // 4
        history_end = raised_end + step if keeps_history else raised_end
        last_end, top_k = history_end + len(last) // 4, values["top_k"] or 0
        head = _OWN_HEAD.pack(  # in the order of `Word`
            end + biases, end + 2 * biases, raised_end, history_end, last_end,
            last_end + len(spills) // 4, values["temperature"], values["top_p"], values["min_p"],
            top_k if top_k < config.vocab_size else config.vocab_size, values["sample_index"],
            logprobs, slot, ticket, step, low, high, prompt_length, counted_from,
        )  # fmt: skip
        parts = ends, head, runs, bias_words, prompt, output, last, spills
        return slot, ticket, b"".join(parts)  # type: ignore[arg-type]

    def _learn(
        self, key: tuple, params: SamplingParams, raised: int, bans: Sequence[int]
    ) -> _Shared:
        check_fit(params, self._config)
        shared = _encode(
            params, None if params.watermark is False else self._watermark, raised, bans
        )
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        if shared.end + len(params.stop_token_ids) + len(params.dry_breaker_ids) <= _LONGEST_KNOWN:
            self._known[key] = shared
        return shared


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


def _encode(
    params: SamplingParams, watermark: Watermark | None, raised: int, bans: Sequence[int]
) -> _Shared:
    """`raised` counts the positive biases, or is -1 for too many. `bans` are further banned ids."""
    uses = _HISTORY if reads_history(params, watermark) else 0
    window = params.penalty_window or MAX_COUNTER
    named, banned = params.logprob_token_ids, (*params.banned_token_ids, *bans)
    allowed = params.allowed_token_ids or ()
    sequences = markers = closing = breakers = breaker_sequences = spared = dry = _NOTHING
    if _penalises(params):
        uses |= _PENALTIES
    if params.logit_bias:
        uses |= _BIAS
    rewards_repeats = (
        params.repetition_penalty < 1 or params.frequency_penalty < 0 or params.presence_penalty < 0
    )
    if params.banned_sequences:
        banned += tuple(ids[0] for ids in params.banned_sequences if len(ids) == 1)
        sequences = _backwards([ids for ids in params.banned_sequences if len(ids) > 1])
    if banned or allowed:
        uses |= _BANNED
    stops = params.stop_token_ids if params.min_tokens else ()
    if params.thinking_budget is not None:
        uses |= _THINKING
        markers = _backwards([params.thinking_start_ids, params.thinking_end_ids])
        if params.thinking_message_ids:
            uses |= _CLOSING
            closing = _backwards(
                [(*params.thinking_message_ids, *params.thinking_end_ids)], MAX_CLOSING
            )
    if params.dry_multiplier:
        uses |= _DRY
        dry = _dry_penalties(params)
        breakers, breaker_sequences = _breakers(params)
        if breaker_sequences:
            uses |= _BREAKER_SEQUENCES
    if params.xtc_probability and params.xtc_spared_ids:
        uses |= _SPARED
        spared = _backwards([tuple(params.xtc_spared_ids)], MAX_SPARED)
    alpha, watermark_window, keys = 0.0, 0, [0, 0, 0, 0]
    if watermark is not None:
        uses |= _WATERMARK
        alpha, watermark_window = watermark.alpha or 0, watermark.max_history or MAX_COUNTER
        keys = [word for key in keys_in_use(watermark) for word in seed_words(key)]

    # A float64 quotient of float32 values rounds to their float32 quotient.
    (repetition,) = _FLOAT.unpack(_FLOAT.pack(params.repetition_penalty))
    derived = {
        "INVERSE_REPETITION": 1 / repetition, "WATERMARK_ALPHA": alpha, "USES": uses,
        "PROMPT_LENGTH": 0, "SPILLS": 0, "SEQUENCES": len(sequences) // MAX_SEQUENCE,
        "RAISED": -1 if rewards_repeats else raised, "THINKING_BUDGET": params.thinking_budget or 0,
        "penalty_window": window, "dry_window": params.dry_window or MAX_COUNTER,
        "WATERMARK_WINDOW": watermark_window,
        "KEY_A_LOW": keys[0], "KEY_A_HIGH": keys[1], "KEY_B_LOW": keys[2], "KEY_B_HIGH": keys[3],
    }  # fmt: skip
    rows = _ROWS.pack(*_by_column(vars(params) | derived))
    runs = (
        named, allowed, banned, stops, sequences, markers, breakers,
        closing, breaker_sequences, spared, dry,
    )  # fmt: skip
    ends = list(accumulate(map(len, runs), initial=_FIRST_ENDS[2]))
    words = struct.pack(f"{ends[-2] - ends[0]}i{len(dry)}f", *chain(*runs))
    return _Shared(
        _ENDS.pack(*_FIRST_ENDS[:2], *ends),
        rows + words,
        ends[-1],
        (0 if named else -1) if params.logprobs is None else params.logprobs,
        uses & _HISTORY != 0,
        window if uses & _PENALTIES else 0,
    )


def _penalises(params: SamplingParams) -> bool:
    return _penalties(vars(params)) != _NO_PENALTIES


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


def _backwards(sequences: Sequence[Sequence[int]], width: int = MAX_SEQUENCE) -> list[int]:
    words: list[int] = []
    for ids in sequences:
        words += *reversed(ids), *[-1] * (width - len(ids))
    return words


def _breakers(params: SamplingParams) -> tuple[list[int], list[int]]:
    """The ids of DRY's breakers of one token, and the words of the longer ones."""
    given = params.dry_breaker_sequences
    longer = [ids for ids in given if len(ids) > 1]
    end = [-1] if 0 < len(longer) < MAX_BREAKER_SEQUENCES else []
    singles = [ids[0] for ids in given if len(ids) == 1]
    return [*params.dry_breaker_ids, *singles], _backwards(longer) + end


def _dry_penalties(params: SamplingParams) -> list[float]:
    excess = np.arange(MAX_MATCH + 1) - params.dry_allowed_length
    base, multiplier = np.array([params.dry_base, params.dry_multiplier], np.float32).tolist()
    penalties = np.minimum(multiplier * base**excess, _LARGEST_DRY_PENALTY)
    return np.where(excess >= 0, penalties, 0).tolist()
