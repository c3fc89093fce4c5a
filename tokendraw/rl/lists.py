"""Sampling masks on the host: the copy that brings them there, and their CSR form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from ..interface.masks import SamplingMasks, kept_ids, mask_values

_HAS_EVENTS = ("cuda", "xpu")


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskLists:
    """The support of each drawn token, request by request.

    Attributes:
        token_ids: int32. The i-th token's support is `token_ids[offsets[i] : offsets[i + 1]]`.
        offsets: int64 [tokens + 1].
        tokens_per_request: int64 [requests]. 0 for a request that failed or is padding.
    """

    token_ids: np.ndarray
    offsets: np.ndarray
    tokens_per_request: np.ndarray

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            array = np.asarray(values)
            if array.ndim != 1 or (
                array.size and (array.dtype.kind not in "iu" or array.min() < 0)
            ):
                raise ValueError(f"{name} must be a flat array of integers from 0 up")
            vars(self)[name] = array.astype(
                np.int32 if name == "token_ids" else np.int64, copy=False
            )
        offsets, tokens = self.offsets, self.tokens_per_request.sum()
        if len(offsets) != tokens + 1:
            raise ValueError(f"offsets has {len(offsets)} values; {tokens} tokens need one more")
        if offsets[0] != 0 or offsets[-1] != len(self.token_ids) or (np.diff(offsets) < 0).any():
            raise ValueError(f"offsets must rise from 0 to len(token_ids)={len(self.token_ids)}")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.token_ids[self.offsets[index] : self.offsets[index + 1]]

    def tolist(self) -> list[list[int]]:
        """Each token's support, as plain lists."""
        token_ids = self.token_ids.tolist()
        return [token_ids[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    @classmethod
    def join(cls, steps: Sequence[MaskLists]) -> MaskLists:
        """The lists of successive steps of the same requests, as each request's whole output."""
        if len({len(step.tokens_per_request) for step in steps}) != 1:
            raise ValueError("give at least one step, and the same number of requests in each")
        by_step = np.stack([step.tokens_per_request for step in steps])
        owners = np.repeat(np.indices(by_step.shape)[1].ravel(), by_step.ravel())
        order = np.argsort(owners, kind="stable")
        sizes = np.concatenate([np.diff(step.offsets) for step in steps])
        offsets = _offsets(sizes[order])
        moves = np.repeat(_offsets(sizes)[order] - offsets[:-1], sizes[order])
        token_ids = np.concatenate([step.token_ids for step in steps])
        return cls(
            token_ids=token_ids[np.arange(len(moves)) + moves],
            offsets=offsets,
            tokens_per_request=by_step.sum(0),
        )


class HostMasks:
    """Starts to copy masks to the host, on the current stream, where they may be overwritten next.

    On CUDA and XPU this returns at once. Other devices finish the copy first.
    """

    def __init__(self, masks: SamplingMasks) -> None:
        if not isinstance(masks, SamplingMasks):
            raise ValueError(f"masks must be SamplingMasks, not {type(masks).__name__}")
        device = masks.counts.device
        streamed = device.type in _HAS_EVENTS
        self._rows_per_request = masks.rows_per_request
        self._copies = [
            tensor.to("cpu", non_blocking=streamed, copy=True) for tensor in mask_values(masks)
        ]
        self._copied = None
        if streamed:
            self._copied = torch.get_device_module(device).current_stream(device).record_event()

    def __getstate__(self) -> dict[str, object]:
        if self._copied is not None:  # an event cannot be stored, nor an unfinished copy
            self._copied.synchronize()
        return vars(self) | {"_copied": None}

    def lists(self) -> MaskLists:
        """Wait for this copy, and for no later work. Slots with count 0 are left out."""
        if self._copied is not None:
            self._copied.synchronize()
        counts, listed, packed = (tensor.numpy() for tensor in self._copies)
        compact, offsets = counts <= listed.shape[1], _offsets(counts)
        token_ids = np.empty(offsets[-1], np.int32)
        in_use = np.arange(listed.shape[1]) < (counts * compact)[:, None]
        token_ids[np.repeat(compact, counts)] = listed[in_use]
        for row in np.flatnonzero(~compact):
            token_ids[offsets[row] : offsets[row + 1]] = kept_ids(packed[row])
        return MaskLists(
            token_ids=token_ids,
            offsets=_offsets(counts[counts > 0]),
            tokens_per_request=(counts > 0).reshape(-1, self._rows_per_request).sum(1),
        )


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes, dtype=np.int64)])
