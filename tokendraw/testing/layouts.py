"""The same logits, laid out in memory in the ways that engines hand them over.

All the memory around them holds NaN, so that a stray read shows.
"""

import math
from collections.abc import Callable

from torch import Tensor


def place(logits: Tensor, strides: tuple[int, int], offset: int = 0) -> Tensor:
    """A copy of `logits` with these strides, `offset` elements into its allocation."""
    span = sum(size * stride for size, stride in zip(logits.shape, strides, strict=True))
    memory = logits.new_full((offset + span,), math.nan)
    return memory.as_strided(logits.shape, strides, offset).copy_(logits)


def _aligned_width(logits: Tensor) -> int:
    return logits.shape[1] // 128 * 128 + 128


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda logits: place(logits, (logits.shape[1], 1)),
    "aligned rows": lambda logits: place(logits, (_aligned_width(logits), 1)),
    "unaligned start": lambda logits: place(logits, (_aligned_width(logits), 1), offset=1),
    "odd row stride": lambda logits: place(logits, (_aligned_width(logits) + 1, 1)),
    "last position": lambda logits: place(logits, (3 * logits.shape[1], 1), 2 * logits.shape[1]),
    "every other column": lambda logits: place(logits, (2 * logits.shape[1], 2)),
    "transposed": lambda logits: place(logits, (1, logits.shape[0])),
}
