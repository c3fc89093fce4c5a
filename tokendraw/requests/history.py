"""Reads the token ids that a request arrives with."""

import struct
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

TokenIds = Sequence[int] | np.ndarray | Tensor

PLACEHOLDER = -1
_NONE = np.zeros(0, np.int32)


def real_tokens(name: str, ids: TokenIds, vocab_size: int) -> np.ndarray:
    """`ids` as int32, without placeholders. Raises `ValueError` for any other id out of range."""
    if type(ids) is tuple and not ids:
        return _NONE
    try:
        array = _as_array(ids)
    except ValueError:
        raise ValueError(f"{name} must be a flat sequence of token ids, not a nested one") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a flat sequence of token ids, "
            f"not {array.dtype.name} values of shape {list(array.shape)}"
        )
    if not array.size:
        return _NONE
    lowest = array[array.argmin()]  # quicker than `min`
    if lowest < PLACEHOLDER or array[array.argmax()] >= vocab_size:
        first = np.flatnonzero((array < PLACEHOLDER) | (array >= vocab_size))[0]
        raise ValueError(
            f"{name}[{first}]={array[first]} is not valid; "
            f"give ids from 0 to {vocab_size - 1}, or {PLACEHOLDER} as a placeholder"
        )
    return (array[array >= 0] if lowest < 0 else array).astype(np.int32)


def _as_array(ids: TokenIds) -> np.ndarray:
    if isinstance(ids, list) and ids and type(ids[0]) is int:
        with suppress(struct.error, TypeError):  # several times faster than NumPy
            return np.frombuffer(struct.pack(f"{len(ids)}q", *ids), np.int64)
    return np.asarray(ids.detach().cpu() if isinstance(ids, Tensor) else ids)
