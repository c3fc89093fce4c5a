"""Reads the token ids that a request arrives with."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

TokenIds = Sequence[int] | np.ndarray | Tensor

PLACEHOLDER = -1


def count_tokens(name: str, ids: TokenIds, vocab_size: int) -> int:
    """The number of real tokens in `ids`. Raises `ValueError` for any id but those and -1."""
    array = np.asarray(ids.detach().cpu() if isinstance(ids, Tensor) else ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a flat sequence of token ids, "
            f"not {array.dtype.name} values of shape {list(array.shape)}"
        )
    outside = np.flatnonzero((array < PLACEHOLDER) | (array >= vocab_size))
    if outside.size:
        raise ValueError(
            f"{name}[{outside[0]}]={array[outside[0]]} is not valid; "
            f"give ids from 0 to {vocab_size - 1}, or {PLACEHOLDER} as a placeholder"
        )
    return int(np.count_nonzero(array != PLACEHOLDER))
