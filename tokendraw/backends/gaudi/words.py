"""Unsigned 32-bit arithmetic in which no int32 value overflows.

Gaudi does not promise that int32 wraps. So a word is two halves, each from 0 to 65535, and a
constant is two digits, each from -32768 to 32767: a half times a digit always fits.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

HALF = 0xFFFF


class Word(NamedTuple):
    low: Tensor
    high: Tensor


def split(bits: Tensor) -> Word:
    """The word whose bits an int32 tensor holds."""
    return Word(bits & HALF, (bits >> 16) & HALF)


def join(word: Word) -> Tensor:
    """The int32 tensor that holds a word's bits."""
    return ((word.high ^ 0x8000) - 0x8000) * 0x10000 + word.low


def xor(a: Word, b: Word) -> Word:
    return Word(a.low ^ b.low, a.high ^ b.high)


def add(a: Word, b: tuple[Tensor | int, Tensor | int]) -> Word:
    """The sum modulo 2**32."""
    low = a.low + b[0]
    return Word(low & HALF, (a.high + b[1] + (low >> 16)) & HALF)


def multiply(word: Word, constant: int) -> Word:
    """The product modulo 2**32."""
    first, second, _ = digits(constant)
    low = word.low * first
    high = (low >> 16) + ((word.high * first) & HALF) + ((word.low * second) & HALF)
    return Word(low & HALF, high & HALF)


def multiply_wide(word: Word, factor: Sequence[Tensor | int]) -> tuple[Word, Word]:
    """The low and the high word of the 64-bit product. `factor` is as `digits` gives it."""
    first, second, carried = factor
    low, high = word.low * first, word.high * second
    left, right = word.high * first, word.low * second
    column1 = (low >> 16) + (left & HALF) + (right & HALF)
    column2 = (column1 >> 16) + (left >> 16) + (right >> 16) + (high & HALF) + word.low * carried
    column3 = (column2 >> 16) + (high >> 16) + word.high * carried
    return Word(low & HALF, column1 & HALF), Word(column2 & HALF, column3 & HALF)


def digits(constant: int) -> tuple[int, int, int]:
    """Two signed digits in base 65536, lowest first, and the 0 or 1 that they carry out."""
    raised = constant + 0x8000_8000
    return (raised & HALF) - 0x8000, (raised >> 16 & HALF) - 0x8000, raised >> 32
