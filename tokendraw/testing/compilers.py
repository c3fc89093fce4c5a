"""Watches the compilers that are loaded: Triton, numba and torch.compile."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def compilations() -> Iterator[list[str]]:
    """Yield a list that, after the block, names all that it compiled or loaded from a cache."""
    seen: list[str] = []
    watchers = {"triton": _watch_triton, "numba": _watch_numba}
    absent = [name for name in watchers if name not in sys.modules]
    frames = _dynamo_frames()
    with ExitStack() as stack:
        for name, watch in watchers.items():
            if name not in absent:
                stack.enter_context(watch(seen))
        yield seen
    seen.extend(f"{name}: imported late" for name in absent if name in sys.modules)
    if (new_frames := _dynamo_frames() - frames) > 0:
        seen.append(f"torch.compile: {new_frames} frames")


@contextmanager
def _watch_triton(seen: list[str]) -> Iterator[None]:
    from triton import knobs

    earlier = knobs.compilation.listener

    def listener(**event: Any) -> None:
        seen.append(f"triton: {event['src'].name}")
        if earlier:
            earlier(**event)

    knobs.compilation.listener = listener
    try:
        yield
    finally:
        knobs.compilation.listener = earlier


@contextmanager
def _watch_numba(seen: list[str]) -> Iterator[None]:
    from numba.core.event import install_recorder

    # Loading from the disk cache fires no compile event, but it does take the lock.
    with (
        install_recorder("numba:compile") as compiled,
        install_recorder("numba:compiler_lock") as locked,
    ):
        yield
    names = [event.data["dispatcher"].__name__ for _, event in compiled.buffer if event.is_start]
    if locked.buffer:
        seen.extend(f"numba: {name}" for name in names or ["a function from its cache"])


def _dynamo_frames() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["frames"]["total"] if utils else 0
