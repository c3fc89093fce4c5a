"""Each row's request, read by the names of `SamplingParams` and not by our packed layout."""

import torch
from torch import Tensor

from .batch import Batch
from .config import SamplerConfig
from .limits import MAX_COUNTER
from .options import row_options
from .params import COLUMNS, DEFAULTS
from .state import Integer, Real, Uses

__all__ = ["RowRequests"]

_NAMES = (*COLUMNS, "logit_bias", "logprobs", "logprob_token_ids")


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
        """A setting that has a column, or one of "bias" or "logprobs", as [rows, 1].

        Numbers are float32 and integers int32. `logprobs` is -1 for None. `logit_bias` is
        [rows, vocab_size], and `logprob_token_ids` is [rows, max_logprob_token_ids], ending in -1s.
        """
        options, config = self._options, self._config
        if (column := COLUMNS.get(name, "")) in Real.__members__:
            reals = None if options.reals is None else options.reals[:, Real[column], None]
            return self._or_default(reals, DEFAULTS[name], torch.float32)
        if column:
            values = self._integer(Integer[column], DEFAULTS[name])
            is_window = name.endswith("_window")
            return values.masked_fill(values == MAX_COUNTER, 0) if is_window else values
        if name == "logit_bias":
            bias = self._stored("bias", config.vocab_size, Uses.BIAS, 0)
            return self._or_default(bias, 0, torch.float32, config.vocab_size)
        if name == "logprobs":
            return self._or_default(options.logprobs, -1, torch.int32)
        if name == "logprob_token_ids":
            return self._or_default(options.named, -1, torch.int32, config.max_logprob_token_ids)
        raise ValueError(f"{name!r} cannot be read here; use `settings`, or give one of {_NAMES}")

    def prompt_length(self) -> Tensor:
        """int32 [rows, 1]: the position in `history` at which the output starts."""
        return self._integer(Integer.PROMPT_LENGTH) * self._uses(Uses.HISTORY)

    def history(self) -> Tensor:
        """int32 [rows, max_history]: prompt, output and the drafts ahead of the row, by position.

        -1 stands at a placeholder, and from the row's step on. A request none of whose settings
        look at its history has none: it reads as all -1, with a `prompt_length` of 0.
        """
        width, step = self._config.max_history, self.settings.step
        tokens = self._stored("history", width, Uses.HISTORY, -1)
        if tokens is None:
            return self._or_default(None, -1, torch.int32, width)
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

    def _stored(self, name: str, width: int, what: Uses, default: int) -> Tensor | None:
        """A slot keeps an earlier request's values in what its own request does not use."""
        if (by_slot := getattr(self._state, name, None)) is None:
            return None
        by_row = by_slot[:, :width].index_select(0, self._options.slots)
        return by_row.masked_fill(~self._uses(what), default)
