"""Lets threads share one workspace, by taking turns."""

import threading

import torch
from triton.runtime import driver


class Turns:
    """Hold `lock` around a call's launches, and `follow` before the first of them."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self._index, self._thread, self._stream = device.index, 0, 0
        on_gpu = device.type == "cuda"
        self._current_stream = driver.active.get_current_stream if on_gpu else lambda _: 0

    def follow(self) -> None:
        """Wait for the last call's kernels, if another thread put them on another stream."""
        thread, stream = threading.get_ident(), self._current_stream(self._index)
        if stream != self._stream and self._thread not in (0, thread):
            with torch.cuda.device(self._index):
                if not torch.cuda.is_current_stream_capturing():
                    torch.cuda.synchronize()
        self._thread, self._stream = thread, stream
