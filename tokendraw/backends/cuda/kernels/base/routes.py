"""The ways from a row's logits to its token. docs/architecture.md says which row takes which."""

from enum import IntFlag, auto


class Route(IntFlag):
    """A row may take several in turn, such as a race and then a test of its winner."""

    ARGMAX = auto()
    RACE = auto()
    SHORTLIST = auto()
    # Tests of whether top-k and top-p keep a race's winner, the cheapest first.
    SUMMARIES = auto()
    NUCLEUS = auto()
    DENSE = auto()
    PIVOTS = auto()
    SUPPORT = auto()
    REJECTION = auto()
    LATE_EDITS = auto()
    SCANNED_EDITS = auto()
    WATERMARK = auto()


# Those that only save time. With one closed, its rows take the next that applies, and in the end
# that is `SUPPORT`, the exact cut-offs.
SHORTCUTS = (
    Route.LATE_EDITS
    | Route.SHORTLIST
    | Route.SUMMARIES
    | Route.NUCLEUS
    | Route.DENSE
    | Route.PIVOTS
)
