"""Runs a function of tensors as a graph of its own, in whichever mode the device is in."""

import os
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...interface.errors import BackendError
from ...interface.state import RequestState
from ...interface.tensors import bucket

COMPILE_VARIABLE = "TOKENDRAW_GAUDI_COMPILE"

Output = TypeVar("Output")


def buckets(count: int) -> list[int]:
    """The bucket of every size from 1 to `count`."""
    return [1 << power for power in range(bucket(count).bit_length())]


class Runtime:
    """One way to run stages: lazy if it has `mark_step`, compiled with `compiler`, else eager."""

    def __init__(
        self,
        *,
        mark_step: Callable[[], None] | None = None,
        compiler: str | Callable[..., Any] | None = None,
    ) -> None:
        self.lazy = mark_step is not None
        self._mark_step, self._compiler = mark_step, compiler
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def end_graph(self) -> None:
        """Keep the operations so far out of the next lazy graph."""
        if self._mark_step is not None:
            self._mark_step()

    def run(self, stage: Callable[..., Output], *args: Any) -> Output:
        """Call `stage`, a plain function of tensors, records of tensors and sizes."""
        if torch.compiler.is_compiling():
            return stage(*args)
        self.end_graph()
        # Compiled code is specialised on the autograd mode, so the caller's must not show.
        with torch.inference_mode(False), torch.no_grad():
            output = stage(*args) if self._compiler is None else self.run_compiled(stage, args)
        self.end_graph()
        return output

    def run_compiled(self, stage: Callable[..., Output], args: tuple[Any, ...]) -> Output:
        key = (stage, _layout(args))
        if key not in self._compiled:
            assert self._compiler is not None
            self._compiled[key] = torch.compile(
                _with_own_code(stage), backend=self._compiler, fullgraph=True, dynamic=False
            )
        return self._compiled[key](*args)


# Set by the emulation, so that CPU tensors take the path of a card.
stand_in: ContextVar[Runtime | None] = ContextVar("stand_in", default=None)

_EAGER = Runtime()


def runtime_for(device: torch.device) -> Runtime:
    if device.type == "hpu":
        return _card_runtime()
    return stand_in.get() or _EAGER


@cache
def _card_runtime() -> Runtime:
    choice = os.environ.get(COMPILE_VARIABLE) or "1"
    if choice not in ("0", "1"):
        raise BackendError(f"{COMPILE_VARIABLE}={choice!r} is not valid; give 0 or 1")
    if import_module("habana_frameworks.torch.utils.internal").is_lazy():
        return Runtime(mark_step=import_module("habana_frameworks.torch.core").mark_step)
    return Runtime(compiler="hpu_backend" if choice == "1" else None)


def _layout(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, RequestState):
        return value.config, value.reals.device
    if isinstance(value, partial):
        return value.func, _layout(value.args)
    return tuple(map(_layout, value)) if isinstance(value, tuple) else value


def _with_own_code(stage: Any) -> Callable[..., Any]:
    """Dynamo gives up after eight shapes for one code object, and there are more buckets."""
    code = stage.__code__.replace()
    return FunctionType(code, stage.__globals__, None, stage.__defaults__, stage.__closure__)
