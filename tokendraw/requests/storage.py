"""Lays out a `RequestState`, and writes one request into a slot of it."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface.config import SamplerConfig
from ..interface.features import HISTORY_FEATURES, STATE_FEATURES
from ..interface.limits import GROUP, MAX_COUNTER, MAX_MATCH, MAX_SEQUENCE
from ..interface.params import SamplingParams, seed_words
from ..interface.state import COUNT_MASK, MAX_RAISED, SPILL, Integer, Real, RequestState, Uses
from ..interface.watermark import Watermark, keys_in_use

_LARGEST_DRY_PENALTY = 1e37
_REAL_SETTINGS = {
    Real.REPETITION: "repetition_penalty",
    Real.FREQUENCY: "frequency_penalty",
    Real.PRESENCE: "presence_penalty",
    Real.TOP_N_SIGMA: "top_n_sigma",
    Real.TYPICAL_P: "typical_p",
    Real.EPSILON_CUTOFF: "epsilon_cutoff",
    Real.ETA_CUTOFF: "eta_cutoff",
    Real.XTC_PROBABILITY: "xtc_probability",
    Real.XTC_THRESHOLD: "xtc_threshold",
}


class Sparse(NamedTuple):
    """A row as wide as the vocabulary that is 0 but at `ids`. Repeats of an id must agree."""

    ids: np.ndarray  # int64
    values: np.ndarray | int


Rows = dict[str, np.ndarray | Sparse]  # by field of `RequestState`: the start of one slot's row


@torch.inference_mode(False)  # compiled code that reads the state is specialised on that
def allocate_state(config: SamplerConfig, device: torch.device) -> RequestState | None:
    """Room for the features that the config lists, or None if they need none."""
    features = set(config.features)
    if not features & STATE_FEATURES:
        return None
    groups, positions = -(-config.vocab_size // GROUP), config.max_history + 1
    bitmask = (torch.int32, groups * 2)
    layouts: dict[str, tuple[Collection[str], tuple]] = {
        "reals": (STATE_FEATURES, (torch.float32, len(Real))),
        "integers": (STATE_FEATURES, (torch.int32, len(Integer))),
        "history": (HISTORY_FEATURES, (torch.int32, positions)),
        "counts": (["penalties"], (torch.int16, groups * GROUP)),
        "counted": (["penalties"], (torch.int8, groups)),
        # A count spills or borrows at most once in SPILL changes, and a token makes two changes.
        "spills": (["penalties"], (torch.int32, 2 * positions // SPILL + 2, 2)),
        "last_in_prompt": (["penalties"], (torch.int8, positions)),
        "bias": (["bias"], (torch.float32, groups * GROUP)),
        "biased": (["bias"], (torch.int8, groups)),
        "raised": (["bias"], (torch.int32, MAX_RAISED)),
        "banned": (["constraints"], bitmask),
        "stops": (["constraints"], bitmask),
        "sequences": (["constraints"], (torch.int32, config.max_banned_sequences, MAX_SEQUENCE)),
        "markers": (["constraints"], (torch.int32, 2, MAX_SEQUENCE)),
        "breakers": (["dry"], bitmask),
        "dry_penalties": (["dry"], (torch.float32, MAX_MATCH + 1)),
    }
    tensors = {
        name: torch.zeros(config.max_requests + 1, *shape, dtype=dtype, device=device)
        for name, (needed_by, (dtype, *shape)) in layouts.items()
        if features.intersection(needed_by)
    }
    return RequestState(config=config, **tensors)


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


def encode(
    config: SamplerConfig,
    params: SamplingParams,
    prompt: np.ndarray,
    output: np.ndarray,
    watermark: Watermark | None,
) -> Rows:
    """One request's share of the state. Raises `ValueError` if it does not fit."""
    padded = -(-config.vocab_size // GROUP) * GROUP
    history = np.concatenate([prompt, output]) if len(output) else prompt
    sequences = [sequence for sequence in params.banned_sequences if len(sequence) > 1]
    banned = [*params.banned_token_ids, *(s[0] for s in params.banned_sequences if len(s) == 1)]
    rows: Rows = {}
    uses = []
    if reads_history(params, watermark):
        uses.append(Uses.HISTORY)
        if len(history) > config.max_history:
            raise ValueError(
                f"the request has {len(history)} tokens and settings that look at them, "
                f"but max_history={config.max_history}"
            )
        rows["history"] = history
    if _penalises(params):
        uses.append(Uses.PENALTIES)
        rows |= _counts(history, len(prompt), params.penalty_window or MAX_COUNTER, padded)
    if params.logit_bias:
        uses.append(Uses.BIAS)
        ids = np.array(list(params.logit_bias), np.int64)
        biases = np.array(list(params.logit_bias.values()), np.float32)
        rows["bias"], rows["biased"] = Sparse(ids, biases), _groups_of(ids[biases != 0], padded)
    raised = [token for token, bias in (params.logit_bias or {}).items() if bias > 0]
    listed = len(raised) <= MAX_RAISED and not _rewards_repeats(params)
    if raised and listed:
        rows["raised"] = np.array(raised, np.int32)
    if banned or params.allowed_token_ids is not None:
        uses.append(Uses.BANNED)
        bans = rows["banned"] = _bitmask(banned, padded)
        if params.allowed_token_ids is not None:
            bans |= ~_bitmask(params.allowed_token_ids, padded)
    if params.min_tokens:
        rows["stops"] = _bitmask(params.stop_token_ids, padded)
    if sequences:
        rows["sequences"] = _backwards(sequences)
    if params.thinking_budget is not None:
        uses.append(Uses.THINKING)
        rows["markers"] = _backwards([params.thinking_start_ids, params.thinking_end_ids])
    if params.dry_multiplier:
        uses.append(Uses.DRY)
        rows["breakers"] = _bitmask(params.dry_breaker_ids, padded)
        rows["dry_penalties"] = _dry_penalties(params)
    if watermark is not None:
        uses.append(Uses.WATERMARK)

    integers = [0] * len(Integer)
    integers[Integer.USES] = sum(uses)
    integers[Integer.PROMPT_LENGTH] = len(prompt)
    integers[Integer.PENALTY_WINDOW] = params.penalty_window or MAX_COUNTER
    integers[Integer.DRY_WINDOW] = params.dry_window or MAX_COUNTER
    integers[Integer.SPILLS] = len(rows.get("spills", ()))
    integers[Integer.SEQUENCES] = len(sequences)
    integers[Integer.RAISED] = len(raised) if listed else -1
    integers[Integer.NGRAM_SIZE] = params.no_repeat_ngram_size
    integers[Integer.MIN_TOKENS] = params.min_tokens
    integers[Integer.THINKING_BUDGET] = params.thinking_budget or 0
    if watermark is not None:
        integers[Integer.WATERMARK_WINDOW] = watermark.max_history or MAX_COUNTER
        words = [word for key in keys_in_use(watermark) for word in seed_words(key)]
        integers[Integer.KEY_A_LOW : Integer.KEY_B_HIGH + 1] = words
    rows["integers"], rows["reals"] = np.array(integers, np.int32), _reals(params, watermark)
    return rows


def write_slot(state: RequestState, slot: int, rows: Rows) -> None:
    for name, values in rows.items():
        by_slot = getattr(state, name)
        if isinstance(values, Sparse):
            _scatter(by_slot[slot], *values)
        elif len(values) == by_slot.shape[1]:
            upload(by_slot[slot], values)
        elif len(values):
            upload(by_slot[slot, : len(values)], values)


def copy_slot(state: RequestState, source: int, target: int) -> None:
    for field in fields(state):
        if isinstance(tensor := getattr(state, field.name), Tensor):
            if tensor.dtype == torch.int16:  # Gaudi does not copy it; counts come in whole groups
                tensor = tensor.view(torch.int32)
            tensor[target].copy_(tensor[source])


def upload(target: Tensor, values: np.ndarray) -> None:
    """Copy values of the target's dtype, which nothing changes later, without waiting."""
    target.copy_(torch.from_numpy(values), non_blocking=True)


def _scatter(row: Tensor, ids: np.ndarray, values: np.ndarray | int) -> None:
    row.zero_()
    if not len(ids):
        return
    if isinstance(values, int):
        row.index_fill_(0, _bucketed(ids, row.device), values)
    else:
        row.index_copy_(0, _bucketed(ids, row.device), _bucketed(values, row.device))


def _bucketed(values: np.ndarray, device: torch.device) -> Tensor:
    """With repeats up to a power of two, as some devices compile for each shape."""
    missing = (1 << (len(values) - 1).bit_length()) - len(values)
    padded = np.concatenate([values, values[:missing]])
    return torch.from_numpy(padded).to(device, non_blocking=True)


def _penalises(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )


def _rewards_repeats(params: SamplingParams) -> bool:
    return min(params.repetition_penalty - 1, params.frequency_penalty, params.presence_penalty) < 0


def _reals(params: SamplingParams, watermark: Watermark | None) -> np.ndarray:
    reals = [0.0] * len(Real)
    for column, name in _REAL_SETTINGS.items():
        reals[column] = getattr(params, name)
    reals[Real.INVERSE_REPETITION] = float(np.float32(1) / np.float32(params.repetition_penalty))
    reals[Real.WATERMARK_ALPHA] = (watermark and watermark.alpha) or 0
    return np.array(reals, np.float32)


def _counts(history: np.ndarray, prompt_length: int, window: int, padded: int) -> Rows:
    start = max(0, len(history) - window)
    seen = history[start:].astype(np.int64)
    rows: Rows = {"counts": Sparse(seen, ~COUNT_MASK), "counted": _groups_of(seen, padded)}
    if len(history) > prompt_length:
        tokens, totals = np.unique(history[max(start, prompt_length) :], return_counts=True)
        stored = np.where(totals > COUNT_MASK, SPILL, totals)
        counts = np.zeros(padded, np.int16)
        counts[tokens] = stored
        counts[history[start:prompt_length]] |= ~COUNT_MASK
        rows["counts"] = Sparse(seen, counts[seen])
        rows["spills"] = np.stack([tokens, totals - stored], 1)[totals > stored].astype(np.int32)
    if window < MAX_COUNTER:
        from_end = np.unique(history[:prompt_length][::-1], return_index=True)[1]
        last = rows["last_in_prompt"] = np.zeros(prompt_length, np.int8)
        last[prompt_length - 1 - from_end] = 1
    return rows


def _groups_of(ids: np.ndarray, padded: int) -> np.ndarray:
    flags = np.zeros(padded // GROUP, np.int8)
    flags[ids // GROUP] = 1
    return flags


def _bitmask(ids: Collection[int], padded: int) -> np.ndarray:
    flags = np.zeros(padded, np.bool_)
    flags[list(ids)] = True
    return np.packbits(flags, bitorder="little").view("<i4")


def _backwards(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    padded = [[*reversed(ids), *[-1] * (MAX_SEQUENCE - len(ids))] for ids in sequences]
    return np.array(padded, np.int32)


def _dry_penalties(params: SamplingParams) -> np.ndarray:
    excess = np.arange(MAX_MATCH + 1) - params.dry_allowed_length
    base, multiplier = np.array([params.dry_base, params.dry_multiplier], np.float32).tolist()
    penalties = np.minimum(multiplier * base**excess, _LARGEST_DRY_PENALTY)
    return np.where(excess >= 0, penalties, 0).astype(np.float32)
