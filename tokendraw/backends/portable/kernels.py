"""The parts of the pipeline that depend on what a device can do."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor

from ...interface.noise import Purpose
from ...interface.rows import RowSettings
from ...interface.watermark import Watermark
from .chunk import Chunk

Output = TypeVar("Output")


class Kernels(Protocol):
    """All else keeps to static shapes and to 32-bit arithmetic that cannot overflow."""

    def run(self, step: Callable[..., Output], *args: Any) -> Output:
        """Call a plain function of tensors and sizes, as one graph where there are graphs."""
        ...

    def truncate(self, logits: Tensor, chunk: Chunk) -> Tensor:
        """As `PortableSampler.truncate`."""
        ...

    def keep_typical_p(self, logits: Tensor, settings: RowSettings, reals: Tensor) -> Tensor:
        """`extra_filters.keep_typical_p`, with the device's search."""
        ...

    def noise(self, chunk: Chunk, purpose: Purpose) -> Tensor:
        """E(token), float32 [rows, vocab_size]."""
        ...

    def coin(self, chunk: Chunk, purpose: Purpose) -> Tensor:
        """As `interface.noise.coin`, float32 [rows, 1]."""
        ...

    def uniforms(self, watermark: Watermark, keys: Tensor, contexts: Tensor) -> Tensor:
        """u(token), float32 [rows, vocab_size]."""
        ...

    def exponentials(self, uniforms: Tensor) -> Tensor:
        """-log u, precise near u = 1."""
        ...

    def pick(self, scores: Tensor, chunk: Chunk) -> Tensor:
        """As `PortableSampler.pick`."""
        ...
