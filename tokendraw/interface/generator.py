"""A request's seed and step, in the form of the generator that engines pass around."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .checks import check_integer
from .limits import MAX_COUNTER

_OFFSETS_PER_STEP = 4  # what vLLM takes off a generator's offset when it discards a sample
_STEP_BYTES = 4


class SeededGenerator(torch.Generator):
    """A CPU generator that also counts the steps of one request.

    Gaudi's `random_sample` reads its seed, `initial_seed()`, and its `step`, then adds 1 to that.

    Args:
        seed: Any integer from -2**63 to 2**64 - 1, taken modulo 2**64.
        step: The count of tokens before the next one to be drawn, prompt included.
    """

    def __new__(cls, seed: int, step: int = 0) -> SeededGenerator:
        return super().__new__(cls, "cpu")  # type: ignore[call-arg]

    def __init__(self, seed: int, step: int = 0) -> None:
        self.manual_seed(seed)
        self.step = step

    @property
    def step(self) -> int:
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = check_integer("step", step, 0, MAX_COUNTER)

    def rewind(self) -> None:
        """Give back the step of a sample that was discarded, such as a partial prefill's."""
        if self.step == 0:
            raise ValueError("the generator is at step 0, and has no step to give back")
        self.step -= 1

    def manual_seed(self, seed: int) -> SeededGenerator:
        """Start again at step 0, with this seed."""
        super().manual_seed(check_integer("seed", seed, -(2**63), 2**64 - 1) % 2**64)
        self.step = 0
        return self

    def seed(self) -> int:
        """Start again at step 0, with a random seed, and return that."""
        self.step = 0
        return super().seed()

    def get_offset(self) -> int:
        """Four times the step. A plain CPU generator has no offset."""
        return self.step * _OFFSETS_PER_STEP

    def set_offset(self, offset: int) -> SeededGenerator:
        offset = check_integer("offset", offset, 0, MAX_COUNTER * _OFFSETS_PER_STEP)
        if offset % _OFFSETS_PER_STEP:
            raise ValueError(f"offset={offset} must be a multiple of {_OFFSETS_PER_STEP}")
        self.step = offset // _OFFSETS_PER_STEP
        return self

    def get_state(self) -> Tensor:
        """The CPU generator's state, which holds the seed, followed by the step."""
        state = super().get_state()
        return torch.cat([state, state.new_tensor(list(self.step.to_bytes(_STEP_BYTES, "little")))])

    def set_state(self, state: Tensor) -> SeededGenerator:
        own = self.get_state()
        if not isinstance(state, Tensor) or (state.dtype, state.shape) != (own.dtype, own.shape):
            raise ValueError("state must come from a SeededGenerator's get_state(), with its step")
        step = int.from_bytes(state[-_STEP_BYTES:].tolist(), "little")
        check_integer("step", step, 0, MAX_COUNTER)
        super().set_state(state[:-_STEP_BYTES].clone())
        self.step = step
        return self

    def clone_state(self) -> SeededGenerator:
        return type(self)(self.initial_seed()).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.initial_seed(),), bytes(self.get_state().tolist())

    def __setstate__(self, state: bytes) -> None:  # type: ignore[override]
        self.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(seed={self.initial_seed()}, step={self.step})"
