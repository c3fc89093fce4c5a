"""Lists the tokens that reach a threshold, so that each gets a thread of its own."""

import triton
import triton.language as tl

from ..base.compact import compact_bits, compact_groups, listed_groups
from ..base.constants import ABSENT, CANDIDATES, GROUP, THREADS
from ..base.primitives import i32
from ..rows.row import Row, fetch, values


@triton.jit
def gather_from(
    row: Row, maxima: tl.tensor, threshold: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The ids of the logits that reach `threshold`, and their count.

    The list is filled up with ABSENT, and has nothing else if they outnumber CANDIDATES.
    """
    SPAN: tl.constexpr = SPEC.span if SPEC.edited else 2 * SPEC.span
    WORDS: tl.constexpr = SPAN * 8 // THREADS  # a thread has eight tokens in a row, to a word
    ids = row.candidates.to(tl.pointer_type(tl.int32))
    listed = compact_groups(row.listed, maxima >= threshold)
    count, done = i32(0), i32(0)
    while (done < listed) & (count <= CANDIDATES):
        group = listed_groups(row.listed, done, listed, SPAN)
        flags = (values(row, group, fetch(row, group, SPEC), SPEC) >= threshold).to(tl.int32)
        bits = tl.sum(tl.reshape(flags, (WORDS, THREADS, 8)) << tl.arange(0, 8)[None, None, :], 2)
        first = tl.reshape(group[:, None] * GROUP + tl.arange(0, 8)[None, :] * 8, bits.shape)
        count += compact_bits(ids + count, CANDIDATES - count, bits, first, 1)
        done += SPAN
    tl.debug_barrier()
    place = tl.arange(0, CANDIDATES)
    return tl.load(ids + place, place < tl.where(count <= CANDIDATES, count, 0), ABSENT), count
