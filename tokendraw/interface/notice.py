"""Tells a person at a terminal why they are waiting."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PATIENCE = 1.5  # seconds; loading from a cache takes less

_waited: dict[str, float] = {}
_told: dict[str, object] = {}


@contextmanager
def compiling(backend: str) -> Iterator[None]:
    """Wrap a compile. Once a backend's add up to a wait, one line on stderr says so."""
    if backend in _told or not _has_reader():
        yield
        return
    start = time.monotonic()
    timer = threading.Timer(_PATIENCE - _waited.get(backend, 0), _tell, [backend])
    with suppress(RuntimeError):  # at a thread limit, or at exit
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _waited[backend] = _waited.get(backend, 0) + time.monotonic() - start


def _has_reader() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


def _tell(backend: str) -> None:
    ticket = object()
    if _told.setdefault(backend, ticket) is ticket:  # atomic, so that one thread tells
        with suppress(OSError, ValueError):
            line = f"tokendraw: compiling the {backend} kernels; later runs load them from a cache"
            print(line, file=sys.stderr, flush=True)
