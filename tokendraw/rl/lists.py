"""Sampling masks on the host: the copy that brings them there, and their CSR form."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ..interface.checks import check_integer
from ..interface.masks import SamplingMasks, kept_ids, mask_values
from .formats import read_requests

_HAS_EVENTS = ("cuda", "xpu")
_HIGHEST = 2**31 - 1

Selection = slice | Sequence[int] | np.ndarray | Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskLists:
    """The support of each drawn token, request by request.

    Attributes:
        token_ids: int32. The i-th token's support is `token_ids[offsets[i] : offsets[i + 1]]`.
        offsets: int64 [tokens + 1].
        tokens_per_request: int64 [requests]. 0 for a request that failed or is padding.
        unmasked: bool [tokens], True for a token that has no mask, and so lists no id. None if
            there is no such token.
    """

    token_ids: np.ndarray
    offsets: np.ndarray
    tokens_per_request: np.ndarray
    unmasked: np.ndarray | None = None

    # What `to` leaves for scoring: these fields of `Inputs`.
    _spans = _extent = _offsets = _ids = None

    def __post_init__(self) -> None:
        for name in ("token_ids", "offsets", "tokens_per_request"):
            array, dtype = _host(getattr(self, name)), np.int32 if name == "token_ids" else np.int64
            if array.ndim != 1 or (
                array.size and (array.dtype.kind not in "iu" or array.min() < 0)
            ):
                raise ValueError(f"{name} must be a flat array of integers from 0 up")
            if dtype is np.int32 and array.dtype != dtype and array.max(initial=0) > _HIGHEST:
                raise ValueError(f"{name} holds {array.max()}, which is no token's id")
            vars(self)[name] = array.astype(dtype, copy=False)
        offsets, tokens = self.offsets, self.tokens_per_request.sum()
        if len(offsets) != tokens + 1:
            raise ValueError(f"offsets has {len(offsets)} values; {tokens} tokens need one more")
        if offsets[0] != 0 or offsets[-1] != len(self.token_ids) or (np.diff(offsets) < 0).any():
            raise ValueError(f"offsets must rise from 0 to len(token_ids)={len(self.token_ids)}")
        if self.unmasked is not None:
            flags = _host(self.unmasked)
            if flags.dtype != bool or flags.shape != (tokens,) or np.diff(offsets)[flags].any():
                raise ValueError(
                    f"unmasked must be bool [{tokens}], and False where ids are listed"
                )
            vars(self)["unmasked"] = flags if flags.any() else None

    @classmethod
    def from_lists(cls, requests: Iterable[Any]) -> MaskLists:
        """From a list of ids, or None for no mask, for each token of each request.

        In a request's place may stand what vLLM or SGLang returned for it.
        """
        if isinstance(requests, Mapping) or not isinstance(requests, Iterable):
            requests = [requests]
        parts = [
            request
            for index, entry in enumerate(requests)
            for request in read_requests(entry, f"request {index}")
        ]
        ids, sizes = (_joined([part[side] for part in parts]) for side in (0, 1))
        return _from_sizes(ids, sizes, [len(sizes) for _, sizes in parts])

    @classmethod
    def from_padded(cls, ids: Tensor | np.ndarray) -> MaskLists:
        """From integers [requests, positions, width], or [positions, width] for one request.

        A negative id is padding. A position that has no other is left out.
        """
        array = _by_request("ids", _host(ids), "iu", "integers")
        return _from_flags(array[array >= 0], array >= 0)

    @classmethod
    def from_dense(cls, kept: Tensor | np.ndarray) -> MaskLists:
        """From bool [requests, positions, vocabulary], or [positions, vocabulary] for one request.

        A position that keeps nothing is left out. One that keeps everything has no mask.
        """
        flags = _by_request("kept", _host(kept), "b", "bool")
        whole = flags.all(2)
        ids = [np.flatnonzero(row) for request in flags for row in request if not row.all()]
        return _from_flags(_joined(ids), flags, whole)

    @classmethod
    def cat(cls, parts: Sequence[MaskLists]) -> MaskLists:
        """The requests of each part in turn, on the first part's device."""
        if not len(parts) or not all(isinstance(part, MaskLists) for part in parts):
            raise ValueError("give at least one part, and only MaskLists")
        return parts[0]._beside(_concatenated(parts))

    @classmethod
    def join(cls, steps: Sequence[MaskLists]) -> MaskLists:
        """The lists of successive steps of the same requests, as each request's whole output."""
        if len({len(step.tokens_per_request) for step in steps}) != 1:
            raise ValueError("give at least one step, and the same number of requests in each")
        by_step = np.stack([step.tokens_per_request for step in steps])
        owners = np.repeat(np.indices(by_step.shape)[1].ravel(), by_step.ravel())
        order = np.argsort(owners, kind="stable")
        return steps[0]._beside(_concatenated(steps)._take(order, by_step.sum(0)))

    @classmethod
    def load(cls, file: str | os.PathLike[str] | IO[bytes]) -> MaskLists:
        """What `save` wrote. Nothing is unpickled."""
        stored = np.load(file, allow_pickle=False)
        if "tokens_per_request" not in getattr(stored, "files", ()):
            raise ValueError(f"{file} was not written by MaskLists.save")
        with stored:
            return cls(**{name: stored[name] for name in stored.files})

    def save(self, file: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the fields in NumPy's npz format, under exactly this name."""
        arrays = {name: array for name, array in self.__getstate__().items() if array is not None}
        with open(file, "wb") if isinstance(file, str | os.PathLike) else nullcontext(file) as out:
            np.savez(out, **arrays)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | Selection) -> Any:
        """One token's ids, or the lists of several tokens. Neighbours from one request stay one."""
        if not isinstance(index, slice) and not _host(index).ndim:
            token = range(len(self))[index]  # type: ignore[index]
            if self.unmasked is not None and self.unmasked[token]:
                return None
            return self.token_ids[self.offsets[token] : self.offsets[token + 1]]
        tokens = _selected(index, len(self))
        owners = np.searchsorted(np.cumsum(self.tokens_per_request), tokens, "right")
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        return self._beside(self._take(tokens, np.diff(firsts, append=len(tokens))))

    def requests(self, index: int | Selection) -> MaskLists:
        """The lists of these requests, in this order."""
        chosen = _selected(index, len(self.tokens_per_request))
        counts = self.tokens_per_request[chosen]
        tokens = _ranges(_offsets(self.tokens_per_request)[chosen], counts)
        return self._beside(self._take(tokens, counts))

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self._ids is None else self._ids.device

    def to(self, device: str | torch.device) -> MaskLists:
        """The same lists, with a copy of the ids on `device`, so that scoring there sends none.

        The fields stay NumPy arrays: work is planned on the host, from the lists' sizes.
        """
        ids, offsets = _ascending(self.token_ids, self.offsets)
        sizes, moved = np.where(self._sizes() < 0, -1, np.diff(offsets)), copy.copy(self)
        extent = [sizes.min(initial=0), sizes.max(initial=0), ids.max(initial=0)]
        with torch.inference_mode(False):  # a later call may save them for its backward pass
            vars(moved).update(
                _spans=torch.from_numpy(np.stack([offsets[:-1], sizes])),
                _extent=torch.from_numpy(np.array(extent, np.int64)),
                _offsets=torch.tensor(offsets, device=device),
                _ids=torch.tensor(ids, device=device),
            )
        return moved

    def pad(self, positions: int | None = None, width: int | None = None) -> Tensor:
        """int64 [requests, positions, width] on `device`, filled up with -1 at the end of each.

        By default both are as small as they can be. Nothing is ever cut off.
        """
        if self.unmasked is not None:
            raise ValueError(f"token {self.unmasked.argmax()} has no mask, which ids cannot say")
        counts, sizes = self.tokens_per_request, self._sizes()
        shape = []
        for name, given, needs in (("positions", positions, counts), ("width", width, sizes)):
            least = int(needs.max(initial=0))
            shape.append(least if given is None else check_integer(name, given, least, _HIGHEST))
        padded = np.full((len(counts), *shape), -1, np.int64)
        rows = _ranges(np.arange(len(counts)) * shape[0], counts)
        padded.reshape(-1)[_ranges(rows * shape[1], sizes)] = self.token_ids
        return torch.from_numpy(padded).to(self.device)

    def tolist(self) -> list[Any]:
        """Each token's support, as a plain list, or None if it has no mask."""
        token_ids = self.token_ids.tolist()
        spans = zip(pairwise(self.offsets.tolist()), self._sizes().tolist(), strict=True)
        return [None if size < 0 else token_ids[start:stop] for (start, stop), size in spans]

    def _sizes(self) -> np.ndarray:
        """-1 for a token with no mask."""
        sizes = np.diff(self.offsets)
        return sizes if self.unmasked is None else sizes - self.unmasked

    def _take(self, tokens: np.ndarray, tokens_per_request: np.ndarray) -> MaskLists:
        sizes = self._sizes()[tokens]
        ids = self.token_ids[_ranges(self.offsets[tokens], sizes.clip(0))]
        return _from_sizes(ids, sizes, tokens_per_request)

    def _beside(self, other: MaskLists) -> MaskLists:
        return other if self._ids is None else other.to(self._ids.device)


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


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`range(start, start + size)` for each in turn."""
    offsets = _offsets(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def _host(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int32), *arrays])


def _selected(index: int | Selection, count: int) -> np.ndarray:
    """Raises `IndexError`, as NumPy does."""
    if not isinstance(index, slice):
        index = _host(index)
        index = index.reshape(-1) if index.size else np.zeros(0, np.int64)
    return np.arange(count)[index]


def _by_request(name: str, array: np.ndarray, kinds: str, wanted: str) -> np.ndarray:
    if array.ndim not in (2, 3) or array.dtype.kind not in kinds:
        raise ValueError(
            f"{name} is {array.dtype} {list(array.shape)}; give {wanted} in 2 or 3 dimensions"
        )
    return array if array.ndim == 3 else array[None]


def _from_sizes(ids: np.ndarray, sizes: np.ndarray, tokens_per_request: Any) -> MaskLists:
    return MaskLists(
        token_ids=ids,
        offsets=_offsets(sizes.clip(0)),
        tokens_per_request=tokens_per_request,
        unmasked=sizes < 0,
    )


def _from_flags(ids: np.ndarray, flags: np.ndarray, unmasked: Any = False) -> MaskLists:
    sizes = np.where(unmasked, -1, np.count_nonzero(flags, axis=2))
    return _from_sizes(ids, sizes[sizes != 0], (sizes != 0).sum(1))


def _concatenated(parts: Sequence[MaskLists]) -> MaskLists:
    columns = [(part.token_ids, part._sizes(), part.tokens_per_request) for part in parts]
    return _from_sizes(*map(_joined, zip(*columns, strict=True)))


def _ascending(ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each list sorted and with no repeats, as an engine's need not be."""
    rising = np.ones(len(ids) + 1, bool)
    np.greater(ids[1:], ids[:-1], out=rising[1:-1])
    rising[offsets] = True
    if rising.all():
        return ids, offsets
    firsts = np.arange(len(offsets), dtype=np.int64) << 32
    keys = np.sort(np.repeat(firsts[:-1], np.diff(offsets)) + ids)
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return keys.astype(np.int32), np.searchsorted(keys, firsts)
