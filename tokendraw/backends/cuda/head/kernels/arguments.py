"""What the screen's kernels are compiled for, and their run-time arguments."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import triton.language as tl
from triton import cdiv, next_power_of_2

from .....interface.limits import GROUP
from ...kernels.base.arguments import LOGITS, VECTORS, Floats, Int, Ints, Long, Shorts
from ...kernels.base.spec import THREADS, Spec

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
    keeps_lower: bool = False  # each token's lower bound is stored, for the edits
    block_rows: int = 0  # the tiling of a product
    block_tokens: int = 0
    block_depth: int = 0
    warps: int = THREADS // 32
    pipeline: int = 1

    @property
    def block_width(self) -> int:
        return next_power_of_2(self.depth)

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
        return min(max(next_power_of_2(self.vocab) // 256, 256), 1024)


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
    stale: Ints


class Bounds(NamedTuple):
    """Each logit lies from `lower` to `upper`. Rescoring puts the logit itself in `upper`."""

    upper: LogitsPointer  # the sampler's logits
    lower: LogitsPointer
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

    lows: Floats  # [rows, entries]: edited lower bounds; the singles', then each group's best
    highs: Floats  # [rows, entries]: each group's highest edited upper bound
    dense: Ints  # whether this call has to compute every logit
    opened: Shorts  # [programs, entries]: the groups that may hold a token to rescore
    queues: Ints  # [programs, most_queued]: those tokens
    # The rest is for top-p. All the counts are 0 as a round starts.
    arrivals: Ints  # [rows]
    counts: Ints  # [rows]
    listed: Ints  # [rows, MOST_LISTED]: the tokens that this round has rescored
    tails: Floats  # [rows, 2, 64]: by part, the most mass and the best score that the others have
    pending: Ints  # how many rows need a second round, and then which


class Round(NamedTuple):
    second: Int
    rank: Int  # top-p first rescores down to this entry of `lows`,
    drop: Int  # and in this round so many logits further
