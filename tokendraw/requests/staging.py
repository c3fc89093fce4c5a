"""Holds new requests on the host, to send them to the device together."""

import struct
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch

from ..interface.admission import Admissions, SlotTensors, admit_with_torch
from ..interface.config import SamplerConfig
from ..interface.gate import pass_state
from ..interface.memory import check_plain
from ..interface.seals import Seal, seal_checked
from ..interface.state import RequestState
from ..interface.tensors import check_tensor
from .storage import settings_layout

INBOX_WORDS = 2**18  # for settings, or for histories, beside room for the longest one


class Staging:
    """`records` has each unsent request's record, by slot. `admit` is the backend's, or None."""

    @torch.inference_mode(False)  # the inbox is written in any mode
    def __init__(
        self,
        config: SamplerConfig,
        by_slot: SlotTensors,
        state: RequestState | None,
        admit: Callable[[Admissions], None] | None,
    ) -> None:
        self.records: dict[int, bytes] = {}
        self._by_slot, self._state, self._admit = by_slot, state, admit
        self._layout = settings_layout(config)
        self._seal: Seal | None = None
        has_history = state is not None and state.history is not None
        self._room = INBOX_WORDS + config.max_history * has_history
        device = by_slot.seed.device
        words = self._room if admit and device.type != "cpu" else 0
        self._inbox = torch.empty(words, dtype=torch.int32, device=device)

    def put(self, slot: int, record: bytes) -> None:
        if self._admit is None:  # torch ops gain nothing by waiting, and would join `batch`'s graph
            self._send([record])
        else:
            self.records[slot] = record

    def send(self) -> None:
        """In one message, or in as many as the inbox needs."""
        together: list[bytes] = []
        words = 0
        for record in self.records.values():
            size = len(record) // 4 + 1
            if together and words + size > self._room:
                self._send(together)
                together, words = [], 0
            together.append(record)
            words += size
        if together:
            self._send(together)
        self.records.clear()

    def _send(self, records: list[bytes]) -> None:
        self._check_tensors()
        count = len(records)
        starts = accumulate([len(record) // 4 for record in records[:-1]], initial=count)
        message = bytearray().join([struct.pack(f"{count}i", *starts), *records])
        words = np.frombuffer(message, np.int32)
        admit = self._admit or admit_with_torch
        admit(Admissions(words, count, self._inbox, self._by_slot, self._state))

    def _check_tensors(self) -> None:
        """Batches hand them out, so they may have been freed or reshaped."""
        if self._state is not None:
            pass_state(self._state)
        if self._seal is None or not self._seal.holds():
            tensors = [getattr(self._by_slot, name) for name in self._layout]
            for tensor, (name, form) in zip(tensors, self._layout.items(), strict=True):
                check_plain(f"the table's {name}", tensor)
                check_tensor(f"the table's {name}", tensor, *form, self._inbox.device)
            self._seal = seal_checked(None, tensors)
