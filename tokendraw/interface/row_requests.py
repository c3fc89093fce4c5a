"""Each row's request, read by the names of `SamplingParams` and not by our packed layout."""

from functools import partial

import torch
from torch import Tensor

from .batch import Batch
from .config import SamplerConfig
from .limits import (
    MAX_BREAKER_SEQUENCES,
    MAX_CLOSING,
    MAX_COUNTER,
    MAX_MATCH,
    MAX_SEQUENCE,
    MAX_SPARED,
)
from .options import row_options
from .params import COLUMNS, DEFAULTS
from .state import Integer, Real, Uses

__all__ = ["RowRequests"]

_SETS = {"banned_token_ids": "banned", "stop_token_ids": "stops", "dry_breaker_ids": "breakers"}
_LISTS = (
    *("banned_sequences", "dry_breaker_sequences", "xtc_spared_ids"),
    *("thinking_start_ids", "thinking_end_ids", "thinking_message_ids"),
)
_NAMES = (
    *COLUMNS,
    *_SETS,
    *_LISTS,
    "thinking_budget",
    "watermark",
    "logit_bias",
    "logprobs",
    "logprob_token_ids",
)


class RowRequests:
    """For one call, on a batch that `check_call` has passed. Nothing waits for the device.

    Each method returns a new tensor with a row for each of the batch's. Padding and invalid rows
    read as a request with the default settings and no history.

    Attributes:
        settings: As from `row_settings`. `invalid` also marks the rows that a feature makes so.
    """

    def __init__(self, batch: Batch, config: SamplerConfig) -> None:
        self.settings, self._options = row_options(batch, config)
        self._config, self._state = config, batch.state
        self._dead = self.settings.padding | self.settings.invalid

    def read(self, name: str) -> Tensor:
        """A setting, as float32 or int32 [rows, 1], with -1 for None. One with no effect is off.

        `logit_bias` is [rows, vocab_size], and `logprob_token_ids` [rows, max_logprob_token_ids],
        ending in -1s. `banned_token_ids`, which has all that is not allowed, `stop_token_ids` and
        `dry_breaker_ids` are bool [rows, vocab_size]; sequences of one token count among them.
        Other ids are [rows, n], and sequences [rows, n, 32], filled up with -1s in front.
        """
        options, config = self._options, self._config
        if (column := COLUMNS.get(name, "")) in Real.__members__:
            reals = None if options.reals is None else options.reals[:, Real[column], None]
            return self._or_default(reals, DEFAULTS[name], torch.float32)
        if column:
            values = self._integer(Integer[column], DEFAULTS[name])
            is_window = name.endswith("_window")
            return values.masked_fill(values == MAX_COUNTER, 0) if is_window else values
        if name in _SETS:
            return self._id_set(_SETS[name])
        if name in _LISTS:
            return self._backwards(name).flip(-1)
        if name == "thinking_budget":
            return self._integer(Integer.THINKING_BUDGET).masked_fill(
                ~self._uses(Uses.THINKING), -1
            )
        if name == "watermark":
            return self._uses(Uses.WATERMARK)
        if name == "logit_bias":
            return self._stored("bias", self._uses(Uses.BIAS), 0.0, config.vocab_size)
        if name == "logprobs":
            return self._or_default(options.logprobs, -1, torch.int32)
        if name == "logprob_token_ids":
            return self._or_default(options.named, -1, torch.int32, config.max_logprob_token_ids)
        raise ValueError(f"{name!r} cannot be read here; use `settings`, or give one of {_NAMES}")

    def dry_penalties(self) -> Tensor:
        """float32 [rows, 65]: what DRY subtracts for a repeat of each length."""
        return self._stored("dry_penalties", self._uses(Uses.DRY), 0.0, MAX_MATCH + 1)

    def watermark_keys(self) -> Tensor:
        """int32 [rows, 2, 2]: a marked row's first and second key, each with its low half first."""
        columns = range(Integer.KEY_A_LOW, Integer.KEY_B_HIGH + 1)
        return torch.cat([self._integer(Integer(column)) for column in columns], 1).view(-1, 2, 2)

    def prompt_length(self) -> Tensor:
        """int32 [rows, 1]: the position in `history` at which the output starts."""
        return self._integer(Integer.PROMPT_LENGTH) * self._uses(Uses.HISTORY)

    def history(self) -> Tensor:
        """int32 [rows, max_history]: prompt, output and the drafts ahead of the row, by position.

        -1 stands at a placeholder, and from the row's step on. A request none of whose settings
        look at its history has none: it reads as all -1, with a `prompt_length` of 0.
        """
        width, step = self._config.max_history, self.settings.step
        tokens = self._stored("history", self._uses(Uses.HISTORY), -1, width)
        positions = torch.arange(width, dtype=torch.int32, device=step.device)
        drafts, depths = self._options.drafts, self._options.depths
        if drafts is not None and depths is not None:
            index = positions - (step - depths)
            drafted = drafts.int().gather(1, index.clamp(0, drafts.shape[1] - 1))
            tokens = torch.where((index >= 0) & self._uses(Uses.HISTORY), drafted, tokens)
        return tokens.masked_fill((positions >= step) | (tokens < 0), -1)

    def _or_default(
        self, values: Tensor | None, default: float, dtype: torch.dtype, width: int = 1
    ) -> Tensor:
        if values is None:
            return self._dead.new_full((len(self._dead), width), default, dtype=dtype)
        return values.masked_fill(self._dead, default)

    def _integer(self, column: Integer, default: int = 0) -> Tensor:
        integers = self._options.integers
        values = None if integers is None else integers[:, column, None]
        return self._or_default(values, default, torch.int32)

    def _uses(self, what: Uses) -> Tensor:
        return self._integer(Integer.USES) & int(what) != 0

    def _id_set(self, name: str) -> Tensor:
        used = self._uses(Uses.DRY if name == "breakers" else Uses.BANNED)
        used = self._integer(Integer.MIN_TOKENS) > 0 if name == "stops" else used
        words = self._stored(name, used, 0, -(-self._config.vocab_size // 32))
        shifts = torch.arange(32, dtype=torch.int32, device=words.device)
        return (words[:, :, None] >> shifts & 1).flatten(1)[:, : self._config.vocab_size] != 0

    def _backwards(self, name: str) -> Tensor:
        uses, places = self._uses, partial(torch.arange, device=self._dead.device)
        if name == "xtc_spared_ids":
            return self._stored("spared", uses(Uses.SPARED), -1, MAX_SPARED)
        if name == "banned_sequences":
            most = self._config.max_banned_sequences
            filled = places(most) < self._integer(Integer.SEQUENCES)
            return self._stored("sequences", filled, -1, most, MAX_SEQUENCE)
        if name == "dry_breaker_sequences":
            shape = MAX_BREAKER_SEQUENCES, MAX_SEQUENCE
            lists = self._stored("breaker_sequences", uses(Uses.BREAKER_SEQUENCES), -1, *shape)
            return lists.masked_fill((lists[:, :, :1] < 0).cumsum(1) > 0, -1)
        start, end = self._stored("markers", uses(Uses.THINKING), -1, 2, MAX_SEQUENCE).unbind(1)
        if name == "thinking_message_ids":  # it is stored behind the end marker
            behind = places(MAX_CLOSING - MAX_SEQUENCE) + (end >= 0).sum(1, keepdim=True)
            return self._stored("closing", uses(Uses.CLOSING), -1, MAX_CLOSING).gather(1, behind)
        return start if name == "thinking_start_ids" else end

    def _stored(self, name: str, used: Tensor, default: float, *shape: int) -> Tensor:
        """A slot keeps an earlier request's values in what its own request does not use."""
        if (by_slot := getattr(self._state, name, None)) is None:
            dtype = torch.float32 if isinstance(default, float) else torch.int32
            return used.new_full((len(used), *shape), default, dtype=dtype)
        by_row = by_slot[:, : shape[0]].index_select(0, self._options.slots)
        return by_row.masked_fill(~used[..., None] if len(shape) > 1 else ~used, default)
