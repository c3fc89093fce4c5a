"""Recorded masks of either form, as ids for the narrow rows and as bits for the rest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface.scoring import runs
from .job import Inputs

# Bounds on the temporaries of one run of rows.
_MOST_ROWS = 8192
_MOST_PAIRS = 2**21
_MOST_SLOTS = 2**24
_NO_ID = 2**31 - 1


class Pairs(NamedTuple):
    """A run of rows, and the ids that its narrow ones keep. The others have none here."""

    rows: slice
    starts: Tensor  # int64 [rows + 1]
    owners: Tensor  # each id's row, within the run
    ids: Tensor
    slots: Tensor  # each id's place in a flattened tile
    width: int  # of that tile
    saved: slice  # where the ids stand among those of all the runs

    def spread(self, values: Tensor, filler: float) -> Tensor:
        """A value for each id, as [rows, width]."""
        tile = values.new_full(((len(self.starts) - 1) * self.width,), filler)
        return tile.index_copy_(0, self.slots, values).view(-1, self.width)

    def id_tile(self) -> Tensor:
        return self.spread(self.ids, _NO_ID)


class Supports:
    """Which ids each row keeps. It is planned on the host, where the masks' sizes are.

    Attributes:
        sizes: Each row's count of ids; -1 if it has no mask, or has only bits.
    """

    def __init__(self, inputs: Inputs, scored: np.ndarray) -> None:
        self._inputs, self._device, rows = inputs, inputs.wanted.device, len(scored)
        self._starts, self.sizes = np.zeros(rows, np.int64), np.full(rows, -1)
        if inputs.spans is not None:
            listed = slice(None) if len(inputs.spans) == rows else scored
            self._starts[listed], self.sizes[listed] = inputs.spans.numpy().T[:2]
        elif inputs.counts is not None and inputs.ids is not None:
            width, counts = len(inputs.ids) // rows, inputs.counts.cpu().numpy().clip(0)
            self._starts = np.arange(rows) * width
            self.sizes = np.where(counts > width, -1, counts)
        self.sizes[~scored] = 0

    def wide_rows(self, limit: int) -> np.ndarray:
        return np.flatnonzero((self.sizes < 0) | (self.sizes > limit))

    def narrow_runs(self, limit: int) -> Iterator[Pairs]:
        sizes = np.where(self.sizes > limit, 0, self.sizes.clip(0))
        bounds, widest = _bounds(sizes), int(sizes.max())
        for rows in runs(bounds, min(_MOST_ROWS, _MOST_SLOTS // max(widest, 1)), _MOST_PAIRS):
            saved = slice(int(bounds[rows.start]), int(bounds[rows.stop]))
            if saved.stop > saved.start:
                width = -(-int(sizes[rows].max()) // 16) * 16  # which keeps rows aligned
                yield Pairs(rows, *self._gather(rows, sizes[rows], width), width, saved)

    def is_masked(self, rows: slice | np.ndarray) -> bool:
        """Whether `bits` would give any."""
        listed = self._inputs.spans is not None and bool((self.sizes[rows] >= 0).any())
        return listed or self._inputs.packed is not None

    def bits(self, rows: slice | np.ndarray, first_id: int, columns: int) -> Tensor | None:
        """`Tile.kept` for these rows, and for the ids from `first_id` on."""
        if not self.is_masked(rows):
            return None
        size = -(-columns // 8)
        if (packed := self._inputs.packed) is not None:
            index = rows if isinstance(rows, slice) else upload(rows, self._device)
            kept = packed[:, first_id // 8 :][:, : size + 1][index]
            if shift := first_id % 8:
                kept = kept >> shift | F.pad(kept[:, 1:], (0, 1)) << 8 - shift
            return kept[:, :size]
        rows = np.arange(len(self.sizes))[rows]
        sizes = self.sizes[rows].clip(0)
        kept = upload(np.uint8(255) * (self.sizes[rows, None] < 0), self._device).repeat(1, size)
        for part in runs(_bounds(sizes), len(rows), _MOST_PAIRS // 2):
            _, owners, ids, _ = self._gather(rows[part], sizes[part], 0)
            ids = ids - first_id
            inside = ids.clamp(0, columns - 1)
            flags = (inside == ids).byte() << (inside & 7).byte()
            kept[part].view(-1).index_add_(0, owners * size + (inside >> 3), flags)  # ids differ
        return kept

    def _gather(
        self, rows: slice | np.ndarray, sizes: np.ndarray, width: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        assert self._inputs.ids is not None
        bounds, count = _bounds(sizes), len(sizes)
        moves = np.stack([self._starts[rows], np.arange(count) * width]) - bounds[:-1]
        sent = upload(np.concatenate([bounds, sizes, *moves]), self._device)
        starts, repeats, shifts = sent.split([count + 1, count, 2 * count])
        pairs = int(bounds[-1])
        owners = torch.repeat_interleave(repeats, output_size=pairs)
        places = shifts.view(2, count).index_select(1, owners)
        sources, slots = places.add_(torch.arange(pairs, device=self._device))
        return starts, owners, self._inputs.ids.index_select(0, sources), slots


def scored_rows(inputs: Inputs, vocab_size: int, limit: int) -> np.ndarray:
    """False for padding, if it is worth waiting for the device to learn that. Checks the lists."""
    spans, rows = inputs.spans, len(inputs.wanted)
    if spans is None:
        waits = inputs.head is not None
    else:
        _, sizes, highest = spans.numpy().T
        if highest.max(initial=0) >= vocab_size:
            raise ValueError(f"masks hold the id {highest.max()}, outside vocab_size={vocab_size}")
        wide = inputs.head is not None and ((sizes < 0) | (sizes > limit)).any()
        waits = len(spans) != rows or wide
    if not waits:
        return np.ones(rows, bool)
    scored = (inputs.wanted[:, 0] >= 0).cpu().numpy()
    if spans is not None and len(spans) not in (rows, scored.sum()):
        raise ValueError(f"masks have {len(spans)} lists, but {scored.sum()} tokens are from 0 up")
    return scored


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """CUDA has staged pageable memory by the time that it returns, so it need not wait."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def _bounds(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes, dtype=np.int64)])
