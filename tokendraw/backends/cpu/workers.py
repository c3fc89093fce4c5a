"""Threads that help a caller through a kernel which releases the GIL.

numba's own thread pools will not do: its OpenMP pool aborts after a fork, its work queue aborts
when two threads call it, and TBB is seldom installed.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

Kernel = Callable[..., None]


class _Offer:
    """A share in one call, which lapses if no worker has taken it when the caller is done."""

    def __init__(self, kernel: Kernel, arguments: tuple[int, ...]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._running = threading.Lock()
        self._open = True

    def take(self) -> None:
        with self._running:
            if self._open:
                self._kernel(*self._arguments)

    def close(self) -> None:
        self._open = False
        with self._running:
            pass


class _Pool:
    def __init__(self) -> None:
        self.offers: SimpleQueue[_Offer] = SimpleQueue()
        self._size = 0
        self._growing = threading.Lock()

    def grow(self, size: int) -> int:
        with self._growing:
            while self._size < size:
                try:
                    threading.Thread(target=self._serve, name="tokendraw-cpu", daemon=True).start()
                except RuntimeError:  # at a thread limit, or at exit: fewer give the same tokens
                    break
                self._size += 1
            return min(size, self._size)

    def _serve(self) -> None:
        while True:
            self.offers.get().take()


_pool = _Pool()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def start(count: int) -> int:
    """Have `count` workers ready, and return how many of those could be started."""
    return _pool.grow(count)


def run(kernel: Kernel, arguments: tuple[int, ...], threads: int) -> None:
    """Call `kernel(thread, *arguments)` here as thread 0, and on up to `threads - 1` workers.

    The kernel must claim its work piece by piece, since a busy worker may never join in.
    """
    if threads == 1:
        kernel(0, *arguments)
        return
    offers = [_Offer(kernel, (worker + 1, *arguments)) for worker in range(start(threads - 1))]
    try:
        for offer in offers:
            _pool.offers.put(offer)
        kernel(0, *arguments)
        _close(offers)
    except BaseException:  # even Ctrl-C must wait: the workers hold raw addresses
        _close(offers)
        raise


def _close(offers: list[_Offer]) -> None:
    for offer in offers:
        offer.close()
