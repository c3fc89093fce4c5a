"""One row's request as plain host values, for the rules that look at its history."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...interface.state import Integer, RequestState, Uses


def unpack(bitmask: Tensor, vocab_size: int) -> np.ndarray:
    """bool [vocab_size], from int32 words."""
    bits = np.unpackbits(bitmask.cpu().numpy().view(np.uint8), bitorder="little")
    return bits[:vocab_size].astype(bool)


@dataclass(frozen=True)
class Request:
    state: RequestState
    slot: int
    reals: np.ndarray
    integers: list[int]
    step: int
    history: list[int]  # with the drafts before this row, if it is kept; placeholders are < 0

    @classmethod
    def read(cls, state: RequestState, slot: int, step: int, tentative: list[int]) -> "Request":
        integers, history = state.integers[slot].tolist(), []
        if state.history is not None and integers[Integer.USES] & Uses.HISTORY:
            history = state.history[slot, : step - len(tentative)].tolist() + tentative
        return cls(state, slot, state.reals[slot].cpu().numpy(), integers, step, history)

    def uses(self, what: Uses) -> bool:
        return bool(self.integers[Integer.USES] & what)

    def stored(self, name: str) -> np.ndarray:
        return getattr(self.state, name)[self.slot].cpu().numpy()

    def flags(self, name: str) -> np.ndarray:
        return unpack(getattr(self.state, name)[self.slot], self.state.config.vocab_size)

    def sequences(self, name: str, count: int) -> list[list[int]]:
        return [stored[stored >= 0][::-1].tolist() for stored in self.stored(name)[:count]]

    def ids(self, name: str) -> list[int]:
        return [token for token in self.stored(name).tolist() if token >= 0]

    def ends_with(self, tokens: list[int], ignoring: int = 0) -> bool:
        """Whether the history does, but for its latest `ignoring` tokens."""
        end = len(self.history) - ignoring
        return self.history[max(end - len(tokens), 0) : end] == tokens

    def repeat_length(self, position: int, start: int, most: int) -> int:
        """How far the tokens from `start` to `position` end as the whole history does."""
        history, length = self.history, 0
        most = min(most, position - start)
        while length < most and history[position - 1 - length] == history[-1 - length] >= 0:
            length += 1
        return length
