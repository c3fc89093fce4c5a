"""Recorded masks of either form, as ids for the narrow rows and as bits for the rest."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface.scoring import Lists, ScoreOperations, runs
from .job import Inputs

# Bounds on the temporaries of one run of rows.
_MOST_ROWS = 8192
_MOST_PAIRS = 2**21
_LONGEST = 4096  # of a narrow list


class Run(NamedTuple):
    """Successive rows, and the ids that the narrow ones keep. The others have none here."""

    rows: slice
    lists: Lists
    longest: int
    saved: slice  # where its ids stand among those of all the runs


class Supports:
    """Which ids each row keeps. It is planned on the host, where the masks' sizes are.

    Attributes:
        sizes: Each row's count of ids; -1 if it has no mask, or has only bits.
        wide: The rows that are to be multiplied by the whole head.
    """

    def __init__(self, inputs: Inputs, scored: np.ndarray, vocab_size: int) -> None:
        self._ids, self._packed, self._offsets = inputs.ids, inputs.packed, inputs.offsets
        self._device, self._has_lists = inputs.wanted.device, inputs.spans is not None
        if inputs.spans is not None and _all_narrow(inputs, vocab_size):
            (self._starts, self.sizes), self.wide = inputs.spans.numpy(), np.zeros(0, np.int64)
            return
        rows = len(scored)
        self._starts, self.sizes = np.zeros(rows, np.int64), np.full(rows, -1)
        if inputs.spans is not None:
            listed = slice(None) if inputs.spans.shape[1] == rows else scored
            self._starts[listed], self.sizes[listed] = inputs.spans.numpy()
        elif inputs.counts is not None and inputs.ids is not None:
            width, counts = len(inputs.ids) // rows, np.maximum(inputs.counts.cpu().numpy(), 0)
            self._starts = np.arange(rows) * width
            self.sizes = np.where(counts > width, -1, counts)
        self.sizes[~scored] = 0
        self.wide = _wide_rows(self.sizes, self._device, vocab_size)
        if len(self.wide) or not scored.all():
            self._offsets = None

    @cached_property
    def narrow_runs(self) -> list[Run]:
        ids, offsets, count = self._ids, self._offsets, len(self.sizes)
        if ids is None or not (pairs := ids.shape[0]):
            return []
        if offsets is not None and count <= _MOST_ROWS and pairs <= _MOST_PAIRS:  # as they stand
            longest = int(self.sizes.max())
            return [Run(slice(0, count), Lists(ids, offsets), longest, slice(0, pairs))]
        sizes, found = self.sizes.copy(), []
        sizes[self.wide] = 0
        bounds = _bounds(sizes)
        for rows in runs(bounds, _MOST_ROWS, _MOST_PAIRS):
            own = bounds[rows.start : rows.stop + 1]
            if own[-1] > own[0]:
                lists = self._gather(rows, sizes[rows], own - own[0])
                saved = slice(int(own[0]), int(own[-1]))
                found.append(Run(rows, lists, int(sizes[rows].max()), saved))
        return found

    def is_masked(self, rows: slice | np.ndarray) -> bool:
        """Whether `bits` would give any."""
        listed = self._has_lists and bool((self.sizes[rows] >= 0).any())
        return listed or self._packed is not None

    def bits(
        self, operations: ScoreOperations, rows: slice | np.ndarray, first_id: int, columns: int
    ) -> Tensor | None:
        """`Tile.kept` for these rows, and for the ids from `first_id` on."""
        if not self.is_masked(rows):
            return None
        size = -(-columns // 8)
        if (packed := self._packed) is not None:
            index = rows if isinstance(rows, slice) else upload(rows, self._device)
            kept = packed[:, first_id // 8 :][:, : size + 1][index]
            if shift := first_id % 8:
                kept = kept >> shift | F.pad(kept[:, 1:], (0, 1)) << 8 - shift
            return kept[:, :size]
        rows = np.arange(len(self.sizes))[rows]
        sizes = np.maximum(self.sizes[rows], 0)
        kept = upload(np.uint8(255) * (self.sizes[rows, None] < 0), self._device).repeat(1, size)
        for part in runs(_bounds(sizes), len(rows), _MOST_PAIRS):
            lists = self._gather(rows[part], sizes[part], _bounds(sizes[part]))
            operations.pack(lists, first_id, columns, kept[part])
        return kept

    def _gather(self, rows: slice | np.ndarray, sizes: np.ndarray, bounds: np.ndarray) -> Lists:
        ids, starts, count = self._ids, upload(bounds, self._device), int(bounds[-1])
        assert ids is not None
        listed = sizes > 0
        moves = (self._starts[rows] - bounds[:-1])[listed]
        first = int(moves[0]) if count else 0
        if (moves == first).all():  # the lists follow one another already
            return Lists(ids[first : first + count], starts)
        moves, repeats = upload(np.stack([moves, sizes[listed]]), self._device)
        places = moves.repeat_interleave(repeats, output_size=count)
        places += torch.arange(count, device=self._device)
        return Lists(ids.index_select(0, places), starts)


def scored_rows(inputs: Inputs, vocab_size: int) -> np.ndarray:
    """False for padding, if it is worth waiting for the device to learn that. Checks the lists."""
    rows, waits = inputs.wanted.shape[0], inputs.head is not None
    lists, device = rows, inputs.wanted.device
    if inputs.spans is not None and inputs.extent is not None:
        if (highest := inputs.extent.tolist()[2]) >= vocab_size:
            raise ValueError(f"masks hold the id {highest}, outside vocab_size={vocab_size}")
        waits = waits and not _all_narrow(inputs, vocab_size)
        waits = waits and len(_wide_rows(inputs.spans.numpy()[1], device, vocab_size)) > 0
        waits |= (lists := inputs.spans.shape[1]) != rows
    if not waits:
        return np.ones(rows, bool)
    scored = inputs.wanted[:, 0].cpu().numpy() >= 0
    if lists not in (rows, scored.sum()):
        raise ValueError(f"masks have {lists} lists, but {scored.sum()} tokens are from 0 up")
    return scored


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory on CUDA, where a large copy from any other waits for the device."""
    tensor, cuda = torch.from_numpy(array), device.type == "cuda"
    return (tensor.pin_memory() if cuda else tensor).to(device, non_blocking=cuda)


def _narrow_limit(device: torch.device, vocab_size: int) -> int:
    """The widest mask whose rows of the head are quicker to fetch than all are to multiply."""
    return max(64, min(vocab_size // (128 if device.type == "cuda" else 16), _LONGEST))


def _all_narrow(inputs: Inputs, vocab_size: int) -> bool:
    """Whether each token has a list within that limit, which leaves nothing to plan."""
    assert inputs.spans is not None
    assert inputs.extent is not None
    (least, most, _), wanted = inputs.extent.tolist(), inputs.wanted
    every = least >= 0 and inputs.spans.shape[1] == wanted.shape[0]
    return every and most <= _narrow_limit(wanted.device, vocab_size)


def _wide_rows(sizes: np.ndarray, device: torch.device, vocab_size: int) -> np.ndarray:
    limit = _narrow_limit(device, vocab_size)
    wide = np.flatnonzero((sizes < 0) | (sizes > limit))
    # However few the wide rows, they take five passes over the head or its gradient, where a listed
    # id takes about two rows from memory. So a thin tail of long lists is fetched too.
    tail = sizes[wide]
    thin = ((tail > 0) & (tail <= _LONGEST)).all() and (tail - limit).sum() <= 2 * vocab_size
    return wide[:0] if thin else wide


def _bounds(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes, dtype=np.int64)])
