"""Reads the token ids that a request arrives with."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

TokenIds = Sequence[int] | np.ndarray | Tensor

PLACEHOLDER = -1


def real_tokens(name: str, ids: TokenIds, vocab_size: int) -> np.ndarray:
    """`ids` as int32, without placeholders. Raises `ValueError` for any other id out of range."""
    try:
        array = np.asarray(ids.detach().cpu() if isinstance(ids, Tensor) else ids)
    except ValueError:
        raise ValueError(f"{name} must be a flat sequence of token ids, not a nested one") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a flat sequence of token ids, "
            f"not {array.dtype.name} values of shape {list(array.shape)}"
        )
    if array.size and (array.min() < PLACEHOLDER or array.max() >= vocab_size):
        first = np.flatnonzero((array < PLACEHOLDER) | (array >= vocab_size))[0]
        raise ValueError(
            f"{name}[{first}]={array[first]} is not valid; "
            f"give ids from 0 to {vocab_size - 1}, or {PLACEHOLDER} as a placeholder"
        )
    return array[array >= 0].astype(np.int32)
