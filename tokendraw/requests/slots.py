"""The host's record of which request is in which slot."""

import struct
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from ..interface.batch import PADDING_SLOT
from ..interface.checks import check_integer
from ..interface.errors import TableFullError
from ..interface.limits import MAX_COUNTER
from ..interface.memory import readable
from ..interface.params import SamplingParams

NO_TICKET = -1  # no slot on the device ever has it


class Slots:
    """A ticket tells a request apart from the earlier ones in its slot.

    `take` and `release` may be cut short or repeated, so each can undo the other.
    """

    def __init__(self, count: int) -> None:
        self.requests: dict[int, SamplingParams] = {}
        self._count, self._taken, self._last_ticket = count, bytearray(count), 0
        # What `entries` returns for each slot. Index -1 finds the spare one, which stands for
        # padding. A free slot has a number that is no index at all.
        self._columns = np.full((4, count + 1), NO_TICKET, np.int64)
        self._columns[0], self._columns[1:3] = count + 1, np.arange(count + 1)
        self._columns[0, count] = PADDING_SLOT
        self._latest: tuple[bytes, np.ndarray, list[int]] | None = None

    def next_free(self) -> tuple[int, int]:
        """The lowest free slot, and a new ticket."""
        if (slot := self._taken.find(0)) < 0:
            raise TableFullError(
                f"all max_requests={self._count} slots are in use; "
                "remove a request, or make the table with a larger config"
            )
        self._last_ticket = self._last_ticket % MAX_COUNTER + 1
        return slot, self._last_ticket

    def take(self, slot: int, params: SamplingParams, ticket: int | None = None) -> None:
        """Without a ticket, the slot keeps the one that it last had."""
        self._latest, self._taken[slot], self.requests[slot] = None, 1, params
        self._columns[0, slot] = slot
        if ticket is not None:
            self._columns[3, slot] = ticket

    def release(self, slot: int) -> None:
        self._latest, self._taken[slot], self._columns[0, slot] = None, 0, self._count + 1
        self.requests.pop(slot, None)

    def occupied(self, slot: int) -> int:
        slot = check_integer("slot", slot, 0, self._count - 1)
        if slot not in self.requests:
            raise ValueError(f"slot {slot} holds no request")
        return slot

    def entries(self, slots: Sequence[int] | np.ndarray) -> np.ndarray:
        """int64 [4, len(slots)], not to be changed: the slots, twice the same with the spare one
        for padding, and their tickets. Only a slot's first entry gets its ticket, and so commits.
        """
        if type(slots) is np.ndarray and slots.ndim == 1 and slots.dtype.kind == "i":
            found = self._look_up(slots.astype(np.int64, copy=False).tobytes())
            if found is not None:
                return found[0]
        listed = slots if type(slots) is list else _as_list(slots)
        try:
            found = self._look_up(_packed(listed))
        except (struct.error, TypeError):
            found = None
        if found is None or not {int}.issuperset([type(listed[row]) for row in found[1]]):
            # Go through them one by one, to name the culprit.
            checked = [PADDING_SLOT if s == PADDING_SLOT else self.occupied(s) for s in listed]
            found = self._look_up(_packed(checked))
            assert found is not None
        return found[0]

    def _look_up(self, given: bytes) -> tuple[np.ndarray, list[int]] | None:
        """The entries, and the rows that may have been given as bools."""
        if self._latest is None or self._latest[0] != given:
            try:
                entries = self._columns.take(np.frombuffer(given, np.int64), 1)
            except IndexError:
                return None
            if entries[0].tobytes() != given:
                return None
            slots = entries[1]
            uses = np.bincount(slots, minlength=self._count)[: self._count]
            if uses.item(uses.argmax()) > 1:
                _keep_first_tickets(entries)
            self._latest = given, entries, (slots < 2).nonzero()[0].tolist()
        return self._latest[1:]


def _packed(slots: list[int]) -> bytes:
    return struct.Struct(f"{len(slots)}q").pack(*slots)  # several times faster than NumPy


def _as_list(slots: Sequence[int] | np.ndarray) -> list[int]:
    given = readable("slots", slots) if isinstance(slots, Tensor) else slots
    given = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    if not isinstance(given, Iterable):
        raise ValueError(f"slots={slots!r} must be a list; pass [slot] for one")
    return list(given)


def _keep_first_tickets(entries: np.ndarray) -> None:
    first = np.unique(entries[0], return_index=True)[1]
    tickets = entries[3, first]
    entries[3] = NO_TICKET
    entries[3, first] = tickets
