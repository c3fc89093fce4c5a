"""What the entry point and its stages share: one `Call`, and a `Draw` for each thread."""

from typing import Annotated

import numpy as np

from ..simd.structs import BY_ADDRESS, Bytes, Float32s, Int16s, Int32s, Int64s, caster, struct

NO_TOKEN = -1
RUN = 16  # the most groups that one read may open
SHORTLIST = 1024  # the most tokens that `Draw.shortlist` holds


@struct
class Row:
    """Logits as the resolver sees them: group maxima, and a function that opens groups."""

    # Address of `read(row, first group, count)`, which fills `opened`. A shortlist has none: its
    # logits are whole groups of float32, which `open_group` loads in place.
    read: int
    logits: int  # address
    stride: int
    vocab_size: int
    groups: int
    opened: Float32s
    maxima: Float32s  # padded with -inf to whole blocks of 64 groups
    draw: int  # address, for a `read` that changes what another row gives


@struct
class Source:
    """A tensor of logits, and the addresses of its dtype's functions."""

    scan: int
    read: int
    logits: int
    row_bytes: int
    stride: int


@struct
class Stages:
    """Addresses of `stage(call, draw)` functions. Those that the config does not need are 0."""

    admit: int
    edit: int
    constrain: int
    dry: int
    support: int
    extra_filter: int
    watermark: int
    rejection: int
    logprobs: int
    masks: int


@struct
class State:
    """A `RequestState`, and the sizes of its rows."""

    reals: Float32s
    integers: Int32s
    history: Int32s
    counts: Int16s
    counted: Bytes
    spills: Int32s
    last_in_prompt: Bytes
    bias: Float32s
    biased: Bytes
    raised: Int32s
    banned: Int64s  # a bitmask has one word for each group
    stops: Int64s
    sequences: Int32s
    markers: Int32s
    breakers: Int64s
    dry_penalties: Float32s
    closing: Int32s
    breaker_sequences: Int32s
    spared: Int32s
    vocab_size: int
    groups: int
    max_history: int
    max_spills: int
    max_sequences: int


@struct
class Drafts:
    tokens: Int64s
    owners: Int64s
    depths: Int64s
    first_rows: Int64s
    counts: Int64s
    requests: int
    width: int


@struct
class Logprobs:
    chosen: Float32s
    rank: Int32s
    top_ids: Int32s
    top: Float32s
    named: Float32s
    entropy: Float32s
    wanted: Int32s  # by slot, as is the next
    named_ids: Int32s
    top_width: int
    named_width: int
    mode: int  # an index into LOGPROBS_SOURCES
    as_vllm: int  # this and the next as in `LogprobsMode`
    logits: int


@struct
class Masks:
    counts: Int32s
    token_ids: Int32s
    packed: Bytes
    width: int
    packed_width: int


@struct
class Watermark:
    skip: Bytes
    context_width: int
    scope: int  # an index into SCOPES


@struct
class Verdicts:
    """A `VerifyResult`."""

    tokens: Int64s
    counts: Int32s
    status: Int32s


@struct
class Call:
    """One call's arguments. Those from `stages` on belong to the optional features."""

    next_row: Int64s
    draws: int  # address of the first thread's `Draw`
    thread_bytes: int
    rows: int
    source: Source
    slots: Int64s
    steps: Int64s
    slot_count: int
    seeds: Int32s  # both layouts of a seed are the same eight bytes, low half first
    temperature: Float32s
    top_k: Int32s
    top_p: Float32s
    min_p: Float32s
    sample_index: Int32s
    tokens: Int64s
    status: Int32s
    stages: Stages
    order: int  # as `pack_stages` gives it
    state: State
    grammar: Int32s
    grammar_width: int
    forced: Int64s
    drafts: Drafts
    proposals: Source  # the draft's logits; `row_bytes` goes from one depth to the next
    proposal_request_bytes: int
    watermark: Watermark
    logprobs: Logprobs
    masks: Masks
    verdicts: Verdicts


@struct
class History:
    """A row's committed tokens, and after them its tentative ones."""

    tokens: Int32s
    committed: int
    tentative: Int64s
    length: int
    vocab_size: int


@struct
class Edits:
    """One row's edits. The first three buffers are scratch; the rest are its slot's."""

    kinds: Bytes  # by group
    banned: Int64s
    repeats: Bytes  # by token: the length of the repeat that it would extend
    bias: Float32s
    counts: Int16s
    spills: Int32s
    last_in_prompt: Bytes
    dry_penalties: Float32s
    forced: int


@struct
class Draw:
    """The row that a thread is working on."""

    index: int
    slot: int
    step: int
    seed: int
    sample_index: int
    purpose: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    drawn: bool  # False for a row that failed or is padding
    token: int

    raw: Row
    raw_has_nan: bool
    edited: Row
    trimmed: Row  # `unfiltered` without the tokens that the head cut-off covers
    proposal: Row
    shortlist: Row
    shortlist_ids: Int32s
    unfiltered: Annotated[Row, BY_ADDRESS]  # `raw` or `edited`
    row: Annotated[Row, BY_ADDRESS]  # `unfiltered` or `trimmed`
    peak: np.float32  # of `row`
    first: int  # in the order of `row`

    needs_support: bool  # its filters are beyond `resolve`
    top_p_first: bool  # top-p takes its share of the whole row
    has_support: bool  # the cut-off has been found
    extra_filters: int  # a bit for each `Stage` in use
    filter_stage: int
    filter_temperature: float
    cutoff_logit: np.float32
    cutoff_token: int
    head_logit: np.float32
    head_token: int

    uses: int
    reals: Float32s
    integers: Int32s
    history: History
    edits: Edits


as_row, as_call, as_draw = caster(Row), caster(Call), caster(Draw)
