"""All the code that depends on the logits' dtype: the scan, and the loading of groups.

It handles logits as integer words, so a register takes 16-bit ones at their own width, and
float16 needs no help from the CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....interface.limits import GROUP
from ..simd.lanes import Lanes, convert, full, highest, load, store, view, where
from ..simd.native import Pointer, address_of, inlined, outlined, pointer, prefetch
from .records import as_row

_CACHE_LINE = 64
_LOOKAHEAD = 4096  # bytes; the CPU's own prefetcher stops at the end of each page
_FLOAT16_INFINITY = 0x7C00
_FLOAT32_INFINITY = 0x7F800000

# The integer type of a word, and the word for +inf.
FORMATS = {
    "float16": (np.int16, _FLOAT16_INFINITY),
    "bfloat16": (np.int16, _FLOAT32_INFINITY >> 16),
    "float32": (np.int32, _FLOAT32_INFINITY),
}


@outlined
def _gather(
    words: Pointer, stride: int, vocab_size: int, start: int, filler: int, staging: Pointer
) -> None:
    present = min(GROUP, vocab_size - start)
    for lane in range(present):
        staging[lane] = words[(start + lane) * stride]
    for lane in range(present, GROUP):
        staging[lane] = filler


@inlined
def _load_words(
    words: Pointer, stride: int, vocab_size: int, start: int, filler: int, staging: Pointer
) -> Lanes:
    if stride == 1 and start + GROUP <= vocab_size:
        return load(words, start)
    _gather(words, stride, vocab_size, start, filler, staging)
    return load(staging, 0)


@inlined
def _widen(words: Lanes, infinity: int, width: int) -> Lanes:
    """The float32 values of words that have been extended to int32."""
    if infinity != _FLOAT16_INFINITY:
        return view(words << (32 - width), np.float32)
    magnitude = words & 0x7FFF
    normal = (magnitude << 13) + ((127 - 15) << 23)
    subnormal = view(convert(magnitude, np.float32) * 2.0**-24, np.int32)
    bits = where(magnitude < 0x400, subnormal, normal)
    bits = where(magnitude >= _FLOAT16_INFINITY, bits | _FLOAT32_INFINITY, bits)
    return view(bits | (words >> 15 << 31), np.float32)


def reader_source(word: Any, infinity: int) -> tuple[Callable[..., int], Callable[..., int]]:
    """`scan` and `read` for one format, not yet compiled. Both take the address of a `Row`."""
    width = np.iinfo(word).bits
    group_bytes = GROUP * width // 8
    sign = 1 << width - 1
    filler = infinity - sign  # -inf, for the lanes past the vocabulary

    def scan(row_address: int) -> int:
        """Write each group's highest logit, padded with -inf. Return 1 if a logit is NaN."""
        row = as_row(row_address)
        source, spare = pointer(row.logits, word), pointer(address_of(row.opened), word)
        stride, vocab_size, groups = row.stride, row.vocab_size, row.groups
        keys = pointer(address_of(row.maxima), np.int32)
        store(keys, (groups - 1) // GROUP * GROUP, full(~infinity, np.int32))
        largest = full(0, word)
        ahead = row.logits + _LOOKAHEAD
        for group in range(groups):
            for line in range(0, group_bytes, _CACHE_LINE):
                prefetch(ahead + group * group_bytes + line)
            words = _load_words(source, stride, vocab_size, group * GROUP, filler, spare)
            magnitude = words & (sign - 1)
            largest = where(magnitude > largest, magnitude, largest)
            # With a negative value's magnitude complemented, integers rank as the floats do.
            keys[group] = highest(magnitude ^ (words >> (width - 1)))
        for block in range(0, groups, GROUP):
            key = load(keys, block)
            top = _widen(where(key < 0, key ^ (sign - 1), key), infinity, width)
            store(row.maxima, block, top)
        return int(highest(largest) > infinity)

    def read(row_address: int, first_group: int, count: int) -> int:
        """Open a run of groups as float32, padded with -inf."""
        row = as_row(row_address)
        source, opened = pointer(row.logits, word), row.opened
        stride, vocab_size = row.stride, row.vocab_size
        for place in range(0, count * GROUP, GROUP):
            spare = pointer(address_of(opened) + 4 * place, word)
            start = first_group * GROUP + place
            words = _load_words(source, stride, vocab_size, start, filler, spare)
            store(opened, place, _widen(convert(words, np.int32), infinity, width))
        return 0

    return scan, read
