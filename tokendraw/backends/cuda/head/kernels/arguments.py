"""What the screen's kernels are compiled for, and their run-time arguments."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import triton.language as tl
from triton import cdiv, next_power_of_2

from .....interface.limits import GROUP
from ...kernels.base.arguments import LOGITS, VECTORS, Floats, Int, Ints, Long, Longs, Shorts
from ...kernels.base.spec import THREADS, Spec

CODE_TILE = tl.constexpr(128)  # the codes lie in squares, which makes for long reads
MOST_ROWS = tl.constexpr(64)
MOST_LISTED = tl.constexpr(32_768)

# These are declared with the weight's dtype. `as_logits` gives the first its own.
LogitsPointer = Annotated[Any, LOGITS, VECTORS]
Vectors = Annotated[Any, "*fp32", VECTORS]
Codes = Annotated[Any, "*i8", VECTORS]


@dataclass(frozen=True, kw_only=True)
class HeadSpec(Spec):
    source: str = ""  # a hash of this package's code, for the cache's key
    vocab: int = 0
    width: int = 0
    depth: int = 0  # the width, padded
    weight_stride: int = 0
    wide: bool = False  # the logits are float32
    has_bias: bool = False
    scale: float = 1.0
    cap: float = 0.0
    keeps_lower: bool = False  # each token's low estimate is stored, for the edits
    block_rows: int = 0  # the tiling of a product
    block_tokens: int = 0
    block_depth: int = 0
    warps: int = THREADS // 32
    pipeline: int = 1
    tokens_across: bool = False  # along the columns of the product, where maxima are cheap

    @property
    def block_width(self) -> int:
        return next_power_of_2(self.depth)

    @property
    def doubt(self) -> float:
        """The share of its bound by which a guess may err: 9 standard deviations, or all of it."""
        return min(9 / self.width**0.5, 1.0)

    @property
    def budget(self) -> int:
        """To rescore more tokens than this takes longer than the screen saves."""
        return max(self.vocab // 3, 8192)

    @property
    def vocab_groups(self) -> int:
        return cdiv(self.vocab, GROUP)

    @property
    def singles(self) -> int:
        """Likely tokens crowd the lowest ids, so these have an entry each in `Findings.lows`."""
        return min(max(next_power_of_2(self.vocab) // 8, 256), 1024)

    @property
    def entries(self) -> int:
        return next_power_of_2(self.singles + self.vocab_groups)

    @property
    def most_parts(self) -> int:
        """The programs that may share a row. Each takes the same lanes of every group."""
        return min(max(next_power_of_2(self.vocab) // 512, 1), GROUP)

    @property
    def most_queued(self) -> int:
        """For more than these in one program, it is quicker to compute every logit."""
        return min(max(next_power_of_2(self.vocab) // 512, 256), 512)


class Hidden(NamedTuple):
    start: Annotated[Any, LOGITS]
    row_stride: Long
    column_stride: Long


class Weights(NamedTuple):
    weight: Annotated[Any, LOGITS, VECTORS]
    bias: Annotated[Any, LOGITS]


class Copy(NamedTuple):
    """A `QuantisedHead`, and where on the host to say that it is stale."""

    codes: Codes
    scales: Vectors
    radii: Vectors
    mean: Vectors
    columns: Vectors
    witnesses: Annotated[Any, LOGITS, VECTORS]
    checksums: Ints
    stale: Ints


class Bounds(NamedTuple):
    """Each logit is at most `upper`, until rescoring writes there what the sampler is to see.

    That is the logit itself, -inf for a race's loser, or a raised logit for top-p's winner.
    """

    upper: LogitsPointer  # the sampler's logits
    lower: LogitsPointer  # estimates, which rescoring checks
    stride: Long  # of both; a whole number of groups
    rows: Int


class States(NamedTuple):
    """The hidden states, as the products take them."""

    padded: Annotated[Any, LOGITS, VECTORS]  # [rows, depth]
    digits: Codes  # [rows, 2, depth]: a whole is 128 times the first, plus the second
    steps: Floats
    reaches: Floats
    shifts: Floats  # the product with the mean row


class Findings(NamedTuple):
    """What passes from one kernel to the next."""

    lows: Floats  # [rows, entries]: edited low estimates; the singles', then each group's best
    highs: Floats  # [rows, entries]: each group's highest edited upper bound
    # [4]: whether the back-off, the first round or the second wants every logit; and whether a
    # stale copy does, which holds until a refresh
    dense: Ints
    sweep: Ints  # a token has its checksum compared if it equals this, modulo SWEEP
    backoff: Ints  # [4]: strikes, calls yet to skip, a hash of the settings, and the work done
    opened: Shorts  # [programs, entries]: the groups that may hold a token to rescore
    queues: Ints  # [programs, most_queued]: those tokens
    pool: Ints  # how many tokens are left to `pool_kernel`, and then each with its row
    # The rest is for top-p. All the counts are 0 as a round starts.
    arrivals: Ints  # [rows]
    counts: Ints  # [rows]
    listed: Longs  # [rows, MOST_LISTED]: what this round has rescored, as packed logits and ids
    shares: Floats  # [rows, 2, 64]: by part, the most mass of the others, and the peak of those
    pending: Ints  # how many rows need a second round, and then which


class Round(NamedTuple):
    second: Int
    rank: Int  # top-p first rescores down to this entry of `lows`,
    drop: Int  # and in this round so many logits further
    side_by_side: Int  # rows
    pooled: Int  # only top-p rows are rescored at once
    fine: Int  # a threshold is sought among all of `lows`, which is slower and tighter
