"""Reads the token ids that a request arrives with."""

from array import array as c_array
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from ..interface.memory import readable
from ..interface.state import PLACEHOLDER

TokenIds = Sequence[int] | np.ndarray | Tensor

PADDING = -1
_NONE = np.zeros(0, np.int32)
_UNSIGNED = {np.dtype(kind): np.dtype(f"u{kind[1]}") for kind in ("i4", "u4", "i8")}


def real_tokens(name: str, ids: TokenIds, vocab_size: int) -> np.ndarray:
    """`ids` as contiguous int32, without any -1. Raises `ValueError` for others out of range."""
    return _read(name, ids, vocab_size, placeholders=False)


def prompt_tokens(name: str, ids: TokenIds, vocab_size: int) -> np.ndarray:
    """The same, but an id past the vocabulary, such as an image's, becomes `PLACEHOLDER`."""
    return _read(name, ids, vocab_size, placeholders=True)


def _read(name: str, ids: TokenIds, vocab_size: int, placeholders: bool) -> np.ndarray:
    if type(ids) is tuple and not ids:
        return _NONE
    array = ids if type(ids) is np.ndarray else _as_array(name, ids)
    if array.ndim == 1 and len(array) and (unsigned := _UNSIGNED.get(array.dtype)) is not None:
        wrapped = array.view(unsigned)  # negative ids become the highest
        if wrapped.item(wrapped.argmax()) < vocab_size:  # quicker than `max`
            return np.ascontiguousarray(array, np.int32)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a flat sequence of token ids, "
            f"not {array.dtype.name} values of shape {list(array.shape)}"
        )
    if not array.size:
        return _NONE
    past = array >= vocab_size
    if (bad := (array < PADDING) | (past & (not placeholders))).any():
        first = bad.argmax()
        raise ValueError(
            f"{name}[{first}]={array[first]} is not valid; "
            f"give ids from 0 to {vocab_size - 1}, or {PADDING} for one to skip"
        )
    return np.where(past, PLACEHOLDER, array.astype(np.int32))[array >= 0]


def _as_array(name: str, ids: TokenIds) -> np.ndarray:
    if isinstance(ids, list) and ids and type(ids[0]) is int:
        with suppress(OverflowError, TypeError):  # several times faster than NumPy
            return np.frombuffer(c_array("I", ids), np.uint32)
    if isinstance(ids, Tensor):
        ids = readable(name, ids)
        return (ids.float() if ids.is_floating_point() else ids).numpy(force=True)  # no bfloat16
    try:
        return np.asarray(ids)
    except ValueError:
        raise ValueError(f"{name} must be a flat sequence of token ids, not a nested one") from None
