"""The emulated card: applies the rules, and counts operations and graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from ..runtime import Output, Runtime, stand_in
from ..startup import check_known_answers, holds_int64
from .call import Call
from .modes import DeviceOperations, HostTensors
from .rules import Breaches, EmulationError, Rule, check_after, check_before, check_values
from .table import VIEWS
from .ties import run_shuffled

MODES = ("eager", "lazy", "compile")

_current: ContextVar[Emulation] = ContextVar("emulation")
_native: set[Hashable] = set()  # signatures that broke no rule: only their values remain to check


class Emulation:
    """Inside `with Emulation():`, CPU tensors stand for tensors on a card.

    Breaking a `Rule` raises `EmulationError`, and ties fall at random. It may be entered again,
    and goes on counting.

    Args:
        mode: In "eager" each operation is a graph. In "lazy" a graph runs up to the next
            `mark_step`, and int64 has 32 bits. "compile" is "eager" with each of the backend's
            stages traced by Dynamo as one graph.
        allow: Rules that are not enforced.

    Attributes:
        operations: How often each operation ran on the device. Views are not counted.
        graphs: The distinct graphs that the device would have compiled.
        traces: How often Dynamo traced a stage. Its results are shared by the whole process.
    """

    def __init__(self, mode: str = "eager", *, allow: Collection[Rule] = ()) -> None:
        if mode not in MODES:
            raise ValueError(f"mode={mode!r} must be one of {MODES}")
        self.mode, self._allowed = mode, frozenset(allow)
        self.operations: Counter[str] = Counter()
        self.graphs: set[Hashable] = set()
        self.traces = 0
        self._pending: list[Hashable] = []
        self._fusing = mode == "lazy"
        self._shuffler = torch.Generator().manual_seed(0)
        self._dispatch = DeviceOperations(self._run)
        self._functions = HostTensors(self._dispatch, self._on_read)
        self._scopes: list[ExitStack] = []

    @staticmethod
    def current() -> Emulation | None:
        """The innermost emulation that this thread is in."""
        return _current.get(None)

    def __enter__(self) -> Emulation:
        return self._enter(_checked_runtime(self.mode))

    def __exit__(self, *_: object) -> None:
        self.mark_step()
        self._scopes.pop().close()

    def mark_step(self) -> None:
        """End the graph that is being gathered."""
        if self._pending:
            self.graphs.add(tuple(self._pending))
            self._pending.clear()

    def _enter(self, runtime: Runtime) -> Emulation:
        scope = ExitStack()
        if outer := self.current():
            scope.enter_context(outer._unwatched())
        scope.callback(_current.reset, _current.set(self))
        scope.callback(stand_in.reset, stand_in.set(runtime))
        scope.enter_context(self._watched())
        self._scopes.append(scope)
        return self

    @contextmanager
    def _watched(self) -> Iterator[None]:
        with self._dispatch, self._functions:
            yield

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._functions.__exit__(None, None, None)
        self._dispatch.__exit__(None, None, None)
        try:
            yield
        finally:
            self._dispatch.__enter__()
            self._functions.__enter__()

    def _run(self, call: Call) -> Any:
        signature = call.signature()
        known = signature in _native
        if not known:
            self._enforce(check_before(call))
        self._enforce(check_values(call, narrow=self.mode == "lazy"))
        output = run_shuffled(call, self._shuffler)
        if not known:
            self._enforce(check_after(call, output))
            if not self._allowed:
                _native.add(signature)
        if call.name not in VIEWS:
            self.operations[call.name] += 1
            if not call.name.startswith("empty"):
                self._pending.append(signature)
            if not self._fusing:
                self.mark_step()
        return output

    def _on_read(self, name: str) -> None:
        self.mark_step()
        self._enforce(iter([(Rule.HOST_READ, f"in {name}")]))

    def _enforce(self, breaches: Breaches) -> None:
        for rule, detail in breaches:
            if rule not in self._allowed:
                raise EmulationError(rule, detail)


class _CompilingRuntime(Runtime):
    """Dynamo does not trace under the emulation's modes, so they return inside its graphs."""

    def __init__(self) -> None:
        super().__init__(compiler=self._compile)

    def run_compiled(self, stage: Callable[..., Output], args: tuple[Any, ...]) -> Output:
        with _current.get()._unwatched():
            return super().run_compiled(stage, args)

    @staticmethod
    def _compile(graph: Callable[..., Any], examples: object) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            emulation = _current.get()
            emulation._fusing = True
            try:
                with emulation._watched():
                    return graph(*args)
            finally:
                emulation._fusing = False
                emulation.mark_step()

        _current.get().traces += 1
        return run


@cache
def _checked_runtime(mode: str) -> Runtime:
    """A mode's runtime, past the start-up checks: they alone may read from the device."""
    if mode == "compile":
        runtime: Runtime = _CompilingRuntime()
    else:
        runtime = Runtime(
            mark_step=(lambda: _current.get().mark_step()) if mode == "lazy" else None
        )
    startup = Emulation(mode, allow=[Rule.HOST_READ])._enter(runtime)
    try:
        check_known_answers(runtime, torch.device("cpu"))
        holds_int64(runtime, torch.device("cpu"))
    finally:
        startup.__exit__()
    return runtime
