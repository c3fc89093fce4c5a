"""What vocabulary-parallel sampling asks of a backend, between its collectives.

Tokens travel as the keys and windows of `keys`. `backends.portable.slices` defines each operation
in torch ops.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from .batch import Batch
from .orders import Stage
from .result import SampleResult

DIGIT_BITS = 8
DIGITS = 2**DIGIT_BITS


class Total(IntEnum):
    """The columns that `weigh` gives. All but the last hold the bits of a float64."""

    COUNT = 0
    MASS = auto()  # where the window's first token weighs 1
    MOMENT = auto()  # the sum of mass times level
    DEPTH = auto()  # the sum of distances under the first logit
    SQUARED_DEPTH = auto()
    LAST = auto()  # the last token's key, or the largest int64


class Support(NamedTuple):
    """What the filters have left so far."""

    window: Tensor  # its last key may differ by rank, but only outside the rank's own tokens
    listed: Tensor  # int64 [rows, count]: the first keys of the whole row
    status: Tensor  # int32 [rows]; the window of a row that failed is empty
    toss: Tensor  # float32 [rows, 1]: XTC's coin


class Search(NamedTuple):
    """A radix search for a cut-off, on the high half of the keys, a digit in each round."""

    stage: Stage
    rounds: int  # fewer than 4 if the logits have no more bits
    window: Tensor
    typical: Tensor | None  # float32 [rows, 2]: the mean level and typical-p
    bins: Tensor  # [rows, DIGITS]: int32 counts for top-k, or else int64 masses in any fixed unit
    progress: Tensor  # int64 [rows, 2]: the least rank still in question, and the amount to go
    edges: Tensor  # int64 [rows, 2]


class SliceOperations(Protocol):
    """One rank's ids of every row. `scan` begins a call, and the rest refer to what it was given.

    Tensors are contiguous. A window leaves out the slice's first tokens only under "filters".
    """

    def warmup(self) -> tuple[str, ...]:
        """Compile all that the config can launch, a table's `commit` too, and name it."""
        ...

    def scan(self, logits: Tensor, batch: Batch) -> None:
        """Column 0 is the slice's first id. The edits apply in every operation."""
        ...

    def likeliest(self, count: int) -> Tensor:
        """int64 [rows, 1 + count]: the row's seed, the slice's first keys, and then `NOTHING`s.

        A slice that holds +inf lists only those, and one that fails `HAS_NAN` or `IS_INVALID`.
        """
        ...

    def join(self, lists: Tensor, status: Tensor) -> Support:
        """Merge the ranks' `likeliest`, fill in `status`, and go on with the first rank's seeds."""
        ...

    def narrow(self, support: Support, stages: Sequence[Stage]) -> None:
        """Apply min-p, top-k and top-p by the list alone. A row that needs more becomes INVALID."""
        ...

    def tally(self, search: Search, done: int) -> None:
        """Take a digit from `bins`, which all ranks have summed, and fill them for the next.

        After the last round, fill `edges` instead: the count of the slice's tokens that tie at the
        cut-off, or for typical-p the first and the last of its keys that stay.
        """
        ...

    def cut_ties(self, search: Search, earlier: Tensor) -> None:
        """End the window at the cut-off. `earlier` is the lower ranks' `edges`, [n, rows, 2]."""
        ...

    def weigh(self, window: Tensor, temperature: Tensor, thorough: bool) -> Tensor:
        """int64 [rows, len(Total)], for "filters". `temperature` is float32 [rows, 1], above 0.

        Unless it is `thorough`, it need fill in only the mass and the moment.
        """
        ...

    def race(self, window: Tensor) -> Tensor:
        """int64 [rows]: the slice's winner as a key of its score, in any fixed unit; or `NOTHING`.

        A slice that cannot hold the row's winner may give any key under that one's.
        """
        ...

    def describe(self, result: SampleResult, window: Tensor | None) -> Tensor:
        """int64 [rows, n], in any layout: what `report` needs to know of the slice.

        `result` has its tokens and statuses. `window` is given for processed logprobs.
        """
        ...

    def report(self, descriptions: Tensor, result: SampleResult) -> None:
        """Fill in the logprobs, with only the slice's share of each `rank`."""
        ...


@runtime_checkable
class KeyedSlice(SliceOperations, Protocol):
    """What the feature "xtc_spared" needs as well."""

    def keys_of(self, ids: Tensor) -> Tensor:
        """int64 keys of int32 `ids` [rows, 64]; `NOTHING` for -1 and for other ranks' ids.

        A row that failed may have any keys.
        """
        ...
