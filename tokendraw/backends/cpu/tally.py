"""The backend's optional `tally`."""

import math
from functools import cache
from typing import Any

import numba
import numpy as np

from ...interface.tally import DIGIT_BITS, DIGITS, PEAK_WEIGHT, Tally

_SIGN, _WORD = 2**31, 2**32 - 1


def _add_to_bins(words: Any, levels: Any, prefix: Any, shift: int, bins: Any) -> None:
    """`levels` has no rows if tokens are to be counted."""
    for row in range(words.shape[0]):
        leading = np.int64(prefix[row, 0]) >> shift >> DIGIT_BITS
        for token in range(words.shape[1]):
            word = np.int64(words[row, token])
            key = (word ^ _WORD * (word > _SIGN) | _SIGN * (word <= _SIGN)) >> shift
            if key >> DIGIT_BITS != leading:
                continue
            weight = 1
            if levels.shape[0]:
                weight = int(math.exp(levels[row, token]) * PEAK_WEIGHT)
            bins[row, key & (DIGITS - 1)] += weight


@cache
def _kernel() -> Any:
    signature = "void(u4[:, ::1], f4[:, ::1], u4[:, ::1], i8, i8[:, ::1])"
    return numba.njit(signature, nogil=True)(_add_to_bins)


def tally(given: Tally) -> None:
    levels = given.ranking[:0] if given.levels is None else given.levels
    words, prefix = (part.numpy().view(np.uint32) for part in (given.ranking, given.prefix))
    _kernel()(words, levels.numpy(), prefix, given.shift, given.bins.numpy())
