"""The host's record of which request is in which slot."""

import heapq
import struct
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from ..interface.batch import PADDING_SLOT
from ..interface.checks import check_integer
from ..interface.limits import MAX_COUNTER
from ..interface.params import SamplingParams

NO_TICKET = -1  # no slot on the device ever has it


class Slots:
    """A ticket tells a request apart from the earlier ones in its slot."""

    def __init__(self, count: int) -> None:
        self.requests: dict[int, SamplingParams] = {}
        self._count, self._free, self._last_ticket = count, list(range(count)), 0
        # What `entries` returns for each slot. Index -1 finds the spare one, which stands for
        # padding. A free slot has a number that is no index at all.
        self._columns = np.full((3, count + 1), NO_TICKET, np.int64)
        self._columns[0], self._columns[1] = count + 1, np.arange(count + 1)
        self._columns[0, count] = PADDING_SLOT
        self._latest: tuple[bytes, np.ndarray, list[int]] | None = None

    def next_free(self) -> tuple[int, int]:
        """The slot and the ticket that the next request will get."""
        if not self._free:
            raise ValueError(
                f"all max_requests={self._count} slots are in use; "
                "remove a request, or make the table with a larger config"
            )
        return self._free[0], self._last_ticket % MAX_COUNTER + 1

    def take(self, params: SamplingParams) -> None:
        slot, self._last_ticket = self.next_free()
        heapq.heappop(self._free)
        self.requests[slot], self._latest = params, None
        self._columns[0, slot], self._columns[2, slot] = slot, self._last_ticket

    def release(self, slot: int) -> None:
        del self.requests[slot]
        heapq.heappush(self._free, slot)
        self._columns[0, slot], self._latest = self._count + 1, None

    def occupied(self, slot: int) -> int:
        slot = check_integer("slot", slot, 0, self._count - 1)
        if slot not in self.requests:
            raise ValueError(f"slot {slot} holds no request")
        return slot

    def entries(self, slots: Sequence[int]) -> np.ndarray:
        """int64 [3, len(slots)], not to be changed: the slots, the same with the spare one for
        padding, and their tickets. Only a slot's first entry gets its ticket, and so commits.
        """
        listed = slots if type(slots) is list else _as_list(slots)
        entries = self._look_up(listed)
        if entries is None:  # go through them one by one, to name the culprit
            checked = [PADDING_SLOT if s == PADDING_SLOT else self.occupied(s) for s in listed]
            entries = self._look_up(checked)
            assert entries is not None
        return entries

    def _look_up(self, listed: list[int]) -> np.ndarray | None:
        try:
            given = struct.pack(f"{len(listed)}q", *listed)  # several times faster than NumPy
            if self._latest is not None and self._latest[0] == given:
                _, entries, maybe_bools = self._latest
            else:
                entries = self._columns.take(np.frombuffer(given, np.int64), 1)
                if entries[0].tobytes() != given:
                    return None
                _keep_first_tickets(entries, self._count)
                maybe_bools = (entries[1] < 2).nonzero()[0].tolist()
                self._latest = given, entries, maybe_bools
        except (struct.error, TypeError, IndexError):
            return None
        for row in maybe_bools:
            if type(listed[row]) is not int:
                return None
        return entries


def _as_list(slots: Sequence[int]) -> list[int]:
    given = slots.tolist() if isinstance(slots, Tensor | np.ndarray) else slots
    if not isinstance(given, Iterable):
        raise ValueError(f"slots={slots!r} must be a list; pass [slot] for one")
    return list(given)


def _keep_first_tickets(entries: np.ndarray, spare: int) -> None:
    listed = np.zeros(spare + 1, np.bool_)
    listed[entries[1]] = True
    if np.count_nonzero(listed[:spare]) < np.count_nonzero(entries[0] + 1):
        first = np.unique(entries[0], return_index=True)[1]
        tickets = entries[2, first]
        entries[2] = NO_TICKET
        entries[2, first] = tickets
