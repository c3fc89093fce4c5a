"""What the optional features keep on the device, by slot. A `RequestTable` fills it in."""

from copy import deepcopy
from dataclasses import dataclass, fields, replace
from enum import IntEnum, IntFlag, auto
from typing import Any

import torch
from torch import Tensor

from . import params
from .config import SamplerConfig

COUNT_MASK = 0x7FFF  # the low bits of a `counts` entry; its sign bit says "in the prompt"
SPILL = 2**14  # what a count gives to its slot's spills as it overflows, or borrows from them
MAX_RAISED = 32
PLACEHOLDER = -2  # in a history, for a prompt's id past the vocabulary; it matches no token


def _further_columns(kind: type, members: dict[str, Any]) -> None:
    """Go on with the columns that `SamplingParams` names, and that are not among `members`."""
    for name, column in params.COLUMNS.items():
        if isinstance(params.DEFAULTS[name], kind) and column not in members:
            members[column] = auto()


class Real(IntEnum):
    """The columns of `RequestState.reals`."""

    REPETITION = 0
    INVERSE_REPETITION = auto()  # 1 / REPETITION in float32, so that no device has to divide
    FREQUENCY = auto()
    PRESENCE = auto()
    TOP_N_SIGMA = auto()
    TYPICAL_P = auto()
    EPSILON_CUTOFF = auto()
    ETA_CUTOFF = auto()
    XTC_PROBABILITY = auto()
    XTC_THRESHOLD = auto()
    WATERMARK_ALPHA = auto()
    _further_columns(float, vars())


class Integer(IntEnum):
    """The columns of `RequestState.integers`."""

    USES = 0
    PROMPT_LENGTH = auto()
    PENALTY_WINDOW = auto()  # "all" is stored as the largest int32, as in the next two windows
    DRY_WINDOW = auto()
    WATERMARK_WINDOW = auto()
    SPILLS = auto()  # how many entries of `spills` are filled
    SEQUENCES = auto()  # and how many of `sequences`
    RAISED = auto()  # and of `raised`; -1 if the edits may raise a logit that it does not list
    NGRAM_SIZE = auto()
    MIN_TOKENS = auto()
    THINKING_BUDGET = auto()
    KEY_A_LOW = auto()
    KEY_A_HIGH = auto()
    KEY_B_LOW = auto()
    KEY_B_HIGH = auto()
    _further_columns(int, vars())


class Uses(IntFlag):
    """What a request uses. Its slot may hold stale data in the tensors of anything else."""

    HISTORY = auto()  # a row whose step is past max_history is then INVALID
    PENALTIES = auto()
    BIAS = auto()
    BANNED = auto()
    THINKING = auto()
    DRY = auto()
    WATERMARK = auto()
    CLOSING = auto()
    BREAKER_SEQUENCES = auto()
    SPARED = auto()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RequestState:
    """Contiguous tensors with a row for each slot and a spare one.

    They hold the watermark's keys, so there is no repr, and under a watermark no pickle.

    A tensor is None unless the config lists its feature. `padded` is the vocabulary rounded up to
    whole groups of 64. In a bitmask, token t is bit t % 32 of word t // 32.

    Attributes:
        reals: float32 [slots, len(Real)].
        integers: int32 [slots, len(Integer)].
        history: int32 [slots, max_history + 1]. Prompt and output, as far as the step. A prompt
            may hold `PLACEHOLDER`.
        counts: int16 [slots, padded]. Within the penalty window: how often a token is in the
            output, less its spills, and whether it is in the prompt.
        counted: int8 [slots, padded / 64]. 0 for a group with no count and no spill.
        spills: int32 [slots, n, 2]. Pairs of a token and an amount to add to its count.
        last_in_prompt: int8 [slots, max_history + 1]. 1 where a token of the prompt does not come
            again in the prompt, so that it is forgotten as that position leaves the window.
        bias: float32 [slots, padded].
        biased: int8 [slots, padded / 64]. 0 for a group with no bias.
        raised: int32 [slots, 32]. The ids with a positive bias, if there are no more than that.
        banned: Bitmask [slots, padded / 32] of the ids that are banned or not allowed.
        stops: Bitmask of the ids that `min_tokens` holds back; filled in if that is above 0.
        sequences: int32 [slots, max_banned_sequences, 32]. Each is stored backwards, the banned
            token first, and then -1s.
        markers: int32 [slots, 2, 32]. Thinking's start and end, also backwards and then -1s.
        breakers: Bitmask of DRY's breakers.
        dry_penalties: float32 [slots, 65]. What to subtract, by the length of the repeat.
        closing: int32 [slots, 128]. The thinking message and the end marker, stored as a marker is.
        breaker_sequences: int32 [slots, 128, 32]. DRY's breakers of several tokens, each stored so
            too. The list ends at the first one that begins with -1.
        spared: int32 [slots, 64]. The ids that XTC spares, and then -1s.
    """

    config: SamplerConfig
    reals: Tensor
    integers: Tensor
    history: Tensor | None = None
    counts: Tensor | None = None
    counted: Tensor | None = None
    spills: Tensor | None = None
    last_in_prompt: Tensor | None = None
    bias: Tensor | None = None
    biased: Tensor | None = None
    raised: Tensor | None = None
    banned: Tensor | None = None
    stops: Tensor | None = None
    sequences: Tensor | None = None
    markers: Tensor | None = None
    breakers: Tensor | None = None
    dry_penalties: Tensor | None = None
    closing: Tensor | None = None
    breaker_sequences: Tensor | None = None
    spared: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self.config.watermark is not None:
            raise TypeError(
                "a RequestTable with a watermark, and its batches, cannot be pickled: that would "
                "store the key; keep each request's params and ids, and add it to a new table"
            )
        return vars(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """An older pickle lacks the newer settings' columns."""
        vars(self).update(stored)
        defaults = {column: params.DEFAULTS[name] for name, column in params.COLUMNS.items()}
        for name, columns in (("reals", list(Real)), ("integers", list(Integer))):
            old = stored[name]
            if lacking := [defaults[column.name] for column in columns[old.shape[1] :]]:
                vars(self)[name] = torch.cat([old, old.new_tensor(lacking).expand(len(old), -1)], 1)

    def __copy__(self) -> "RequestState":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RequestState":
        tensors = (field.name for field in fields(self) if field.name != "config")
        return replace(self, **{name: deepcopy(getattr(self, name), memo) for name in tensors})
