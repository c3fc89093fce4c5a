"""The kernels' run-time arguments, in tuples whose annotations give Triton their types.

A pointer for a feature that is off, or for a tensor that was not given, is never followed.
"""

from typing import Annotated, Any, NamedTuple

import triton.language as tl

LOGITS = "the logits' dtype"
VECTORS = "aligned to 16 bytes"

Int = Annotated[Any, "i32"]
Long = Annotated[Any, "i64"]
Bytes = Annotated[Any, "*i8"]
Shorts = Annotated[Any, "*i16"]
Ints = Annotated[Any, "*i32"]
Longs = Annotated[Any, "*i64"]
Floats = Annotated[Any, "*fp32"]

# The bits of `Rows.given`.
TEMPERATURE, TOP_K, TOP_P, MIN_P, SAMPLE_INDEX = (tl.constexpr(1 << bit) for bit in range(5))
# The bits of `OptionalInputs.given`.
LOGPROBS, NAMED, GRAMMAR, FORCED, SKIP, DRAFTS = (tl.constexpr(1 << bit) for bit in range(6))


class Logits(NamedTuple):
    start: Annotated[Any, LOGITS]
    row_stride: Long
    column_stride: Long


class DraftLogits(NamedTuple):
    start: Annotated[Any, LOGITS]
    request_stride: Long
    row_stride: Long
    column_stride: Long
    wide: Int  # they are float32, whatever the target's dtype
    given: Int


class Rows(NamedTuple):
    slots: Longs
    steps: Longs
    seed: Ints
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    sample_index: Ints
    given: Int
    slot_count: Int
    vocab: Int
    parts: Int  # programs that scan one row
    tiles_per_part: Int
    units: Int  # multiprocessors, whose second programs start `delay` nanoseconds late; or 0
    delay: Int


class OptionalInputs(NamedTuple):
    """The batch's tensors that only the optional features read."""

    logprobs: Ints
    named: Ints
    grammar: Ints
    forced: Longs
    skip: Bytes
    drafts: Longs
    owners: Longs
    depths: Longs
    draft_counts: Longs
    given: Int
    grammar_words: Int
    requests: Int
    width: Int


class State(NamedTuple):
    """A `RequestState`, field for field."""

    reals: Floats
    integers: Ints
    history: Ints
    counts: Annotated[Any, "*i16", VECTORS]
    counted: Bytes
    spills: Ints
    last_in_prompt: Bytes
    bias: Annotated[Any, "*fp32", VECTORS]
    biased: Bytes
    raised: Ints
    banned: Ints
    stops: Ints
    sequences: Ints
    markers: Ints
    breakers: Ints
    dry_penalties: Floats
    closing: Ints
    breaker_sequences: Ints
    spared: Ints
    max_history: Int
    max_spills: Int
    max_sequences: Int


class Scratch(NamedTuple):
    """What every config needs of the workspace. Each part has a run of entries for each row."""

    arrivals: Ints  # how many of the row's programs have finished their scan; 0 between calls
    maxima: Floats  # by group
    masses: Floats  # by group: the sum of exp((x - maximum) / T)
    listed: Shorts  # the compacted list of the groups that a stage is to open
    candidates: Annotated[Any, "*i64", VECTORS]


class FeatureBuffers(NamedTuple):
    """The rest of the workspace. A part is empty unless a feature of the config needs it."""

    moments: Floats  # by group, as are the next nine: the sum of weight * level
    raw_maxima: Floats
    report_masses: Floats
    report_moments: Floats
    finite: Floats  # for top-n-sigma: a count, and sums of distances from the maximum
    sums: Floats
    squares: Floats
    max_gumbels: Floats  # under a watermark: no score exceeds `level(maximum)` by more
    draft_maxima: Floats
    draft_masses: Floats
    prepared: Ints  # from the prepare kernel, as are the rest
    bans: Longs  # a word for each group
    dry_flags: Bytes  # by group: whether `dry_amounts` has anything but zeros there
    dry_amounts: Annotated[Any, "*fp32", VECTORS]  # DRY's penalties, by token


class Results(NamedTuple):
    tokens: Longs
    statuses: Ints


class Reports(NamedTuple):
    chosen: Floats
    rank: Ints
    top_ids: Ints
    top: Floats
    named: Floats
    entropy: Floats
    top_width: Int
    named_width: Int


class Masks(NamedTuple):
    counts: Ints
    token_ids: Ints
    packed: Bytes
    width: Int
