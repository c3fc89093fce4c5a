"""What the screen's kernels share."""

from typing import Annotated

import numpy as np

from ..kernels.records import Call, Row
from ..simd.structs import BY_ADDRESS, Float32s, Int16s, Int32s, caster, struct


@struct
class Job:
    """One call. Rows of tokens and of columns are padded to whole groups."""

    call: Annotated[Call, BY_ADDRESS]  # the batch, as the sampler's stages read it
    kind: int  # a hash of its settings, which stays the same as like requests come and go
    next_chunk: int
    vocab_size: int
    tokens: int
    columns: int

    # The projection.
    weight: int  # address
    row_bytes: int
    item_bytes: int
    reader: Row  # widens a row of the weight; its `vocab_size` is the width
    bias: Float32s
    scale: np.float32
    cap: np.float32  # 0 for none
    inverse_cap: np.float32
    lost_bits: int  # of a float32, in the logits' dtype

    # The `QuantisedHead`.
    codes: int  # address
    scales: Float32s
    radii: Float32s
    mean: Float32s
    column_scales: Float32s
    witnesses: int  # address
    checksums: Int32s
    sweep: int  # a token has its checksum compared if it equals this, modulo SWEEP
    stale: bool

    # By row of the batch.
    hidden: Float32s
    whole: Int16s
    steps: Float32s
    reaches: Float32s
    shifts: Float32s
    lower: Float32s  # each logit's bounds, before the edits. Where they meet, it is exact.
    upper: Float32s

    sums: Float32s  # one group
    budget: int  # tokens that may be rescored before the plain matmul would be quicker
    spent: int
    rescored: int


as_job = caster(Job)
