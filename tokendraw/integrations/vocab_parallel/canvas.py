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

    def read(self, ids: Tensor) -> Tensor:
        return self.rows[: len(ids)].gather(1, self._columns(ids))

    @contextmanager
    def showing(self, ids: Tensor, logits: Tensor) -> Iterator[Tensor]:
        """The first rows, with `logits` at `ids` for the time being."""
        rows, columns = self.rows[: len(ids)], self._columns(ids)
        hidden = rows.gather(1, columns)
        try:
            yield rows.scatter_(1, columns, logits.to(rows.dtype))
        finally:
            rows.scatter_(1, columns, hidden)

    def _columns(self, ids: Tensor) -> Tensor:
        return ids.long() % self.rows.shape[1]
