"""Reads masks as Python lists, and as vLLM and SGLang return them. Neither is imported."""

import base64
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from ..interface.checks import shown

_SGLANG = "output_token_sampling_mask"

Request = tuple[np.ndarray, np.ndarray]  # its ids, and each token's count of them; -1 for no mask


def read_requests(entry: Any, name: str) -> Iterator[Request]:
    """One request, or one for each completion if the entry holds several."""
    if isinstance(entry, Mapping):
        entry = entry.get("meta_info", entry)
        if "choices" in entry:
            for choice in entry["choices"]:
                yield from read_requests(choice, name)
        elif f"{_SGLANG}_flat" in entry or f"{_SGLANG}_flat_b64" in entry:
            yield _sglang_array(entry, "flat"), _sglang_array(entry, "row_lengths")
        else:
            yield _from_lists(entry.get(_SGLANG, entry.get("sampling_mask")), name)
    elif hasattr(entry, "outputs"):
        for completion in entry.outputs:
            yield from read_requests(completion, name)
    else:
        mask = getattr(entry, "sampling_mask", entry)
        yield _from_lists(getattr(mask, "token_ids", mask), name)


def _sglang_array(info: Mapping[str, Any], field: str) -> np.ndarray:
    key = f"{_SGLANG}_{field}"
    if f"{key}_b64" in info:
        return np.frombuffer(base64.b64decode(info[f"{key}_b64"]), info[f"{key}_b64_dtype"])
    return np.array(info[key], np.int64)


def _from_lists(tokens: Any, name: str) -> Request:
    if tokens is None:
        raise ValueError(f"{name} has no masks; ask the engine with return_sampling_mask=True")
    try:
        kept = [ids.tolist() if hasattr(ids, "tolist") else ids for ids in tokens]
        sizes = np.array([-1 if ids is None else len(ids) for ids in kept], np.int64)
        ids = np.array(list(chain.from_iterable(filter(None, kept))))
        if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
            return ids.astype(np.int64), sizes
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} is {shown(tokens)}; it must hold a list of ids for each token")
