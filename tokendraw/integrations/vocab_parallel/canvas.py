"""Rows of -inf, as wide as the vocabulary, on which logits stand at their global ids.

Noise, bias, counts and bans all go by id, so a backend's kernels read such a row as it is.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...interface.config import SamplerConfig
from ...interface.limits import GROUP


class Canvas:
    """Id -1 stands for no token. It goes to a column of padding."""

    def __init__(self, config: SamplerConfig, device: torch.device, dtype: torch.dtype) -> None:
        columns = (config.vocab_size // GROUP + 1) * GROUP
        with torch.inference_mode(False):
            self.rows = torch.full(
                (config.max_rows, columns), -math.inf, dtype=dtype, device=device
            )
        self._row_numbers = torch.arange(config.max_rows, device=device)[:, None]

    def read(self, ids: Tensor) -> Tensor:
        return self.rows[self._places(ids)]

    @contextmanager
    def showing(self, ids: Tensor, logits: Tensor) -> Iterator[Tensor]:
        """The first rows, with `logits` at `ids` for the time being."""
        places = self._places(ids)
        hidden = self.rows[places]
        # Not `scatter_`, which on the CPU converts a whole 16-bit tensor to float32 and back.
        try:
            yield self.rows.index_put_(places, logits)[: len(ids)]
        finally:
            self.rows.index_put_(places, hidden)

    def _places(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self._row_numbers[: len(ids)], ids.long() % self.rows.shape[1]
