"""Checking draft tokens against the target model's logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from .batch import PADDING_SLOT, Batch
from .call import admit_inputs, check_allocated
from .config import SamplerConfig
from .gate import Layout, pass_logits
from .memory import writing
from .result import SampleResult, Status, raise_for_statuses
from .sampler import Sampler
from .tensors import check_tensor, leading_size


@dataclass(frozen=True, kw_only=True, eq=False)
class VerifyResult:
    """Each request's accepted drafts, and after them a corrected or a bonus token.

    Attributes:
        tokens: int64 [requests, width + 1], and -1 past a request's count.
        counts: int32 [requests]. 0 for padding.
        status: int32 [requests]. If a row that was reached failed, this is its status, and the
            count covers the tokens before it.
        rows: The draw at each row of the logits. A request's first `count` rows hold its tokens,
            with their logprobs and masks; its other rows mean nothing.
    """

    tokens: Tensor
    counts: Tensor
    status: Tensor
    rows: SampleResult

    _seal = None  # the gate gives each instance its own

    def __post_init__(self) -> None:
        if not isinstance(self.rows, SampleResult):
            raise ValueError(f"rows must be a SampleResult, not {type(self.rows).__name__}")
        requests, device = leading_size("tokens", self.tokens), self.rows.tokens.device
        check_tensor("tokens", self.tokens, torch.int64, (requests, self.tokens.shape[-1]), device)
        check_tensor("counts", self.counts, torch.int32, (requests,), device)
        check_tensor("status", self.status, torch.int32, (requests,), device)

    @classmethod
    def empty(cls, batch: Batch, config: SamplerConfig) -> VerifyResult:
        """An unfilled result for batches of this shape, to pass as `out`."""
        requests, width = _draft_shape(batch)
        device = batch.slots.device
        return cls(
            tokens=torch.empty(requests, width + 1, dtype=torch.int64, device=device),
            counts=torch.empty(requests, dtype=torch.int32, device=device),
            status=torch.empty(requests, dtype=torch.int32, device=device),
            rows=SampleResult.empty(batch.slots.shape[0], device, config),
        )

    def check(self) -> VerifyResult:
        """Wait for the device, then raise `SamplingError` if a request failed, or return self."""
        raise_for_statuses(self.status, "request")
        return self


@runtime_checkable
class Verifier(Sampler, Protocol):
    """A sampler whose backend has the "speculation" feature."""

    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        """Accept drafts so that the output is distributed exactly as the target's.

        `logits` has a row for each draft in `batch.drafts`, and one more for each request.
        By default a draft is accepted if it is the token that `sample` draws there, so a seed
        gives the same text as without speculation. `draft_logits` [requests, width, vocabulary]
        chooses the classical rejection rule; their softmax must be what the drafts were drawn from.
        """
        ...


def _draft_shape(batch: Batch) -> torch.Size:
    if not isinstance(batch, Batch) or batch.drafts is None or batch.drafts.counts is None:
        raise ValueError("batch has no drafts to verify; make it with batch(slots, drafts=...)")
    if len(shape := batch.drafts.tokens.shape) != 2:
        raise ValueError(f"drafts have shape {list(shape)}, not [requests, width]")
    return shape


def check_verify(
    sampler: Sampler,
    logits: Tensor,
    batch: Batch,
    draft_logits: Tensor | None,
    out: VerifyResult | None,
) -> VerifyResult:
    """Check the arguments of `verify`, and return the result to fill: `out`, or a new one."""
    return admit_verify(sampler, logits, batch, draft_logits, out)[4]


def admit_verify(
    sampler: Sampler,
    logits: Tensor,
    batch: Batch,
    draft_logits: Tensor | None,
    out: VerifyResult | None,
) -> tuple[Tensor, Layout, Batch, Tensor | None, VerifyResult]:
    """As `check_verify`, and gives the inputs to read in place of the caller's."""
    requests, width = _draft_shape(batch)
    if out is None:
        logits, layout, batch = admit_inputs(sampler, logits, batch, None, None)
        out = VerifyResult.empty(batch, sampler.config)
        check_allocated(out.tokens, layout)
    elif isinstance(out, VerifyResult) and out.tokens.shape == (requests, width + 1):
        logits, layout, batch = admit_inputs(sampler, logits, batch, out, out.rows)
    else:
        raise ValueError(f"out must be a VerifyResult for {requests} requests of {width} drafts")
    if draft_logits is None:
        return logits, layout, batch, None, out
    if "rejection" not in sampler.config.features:
        raise ValueError(
            "draft_logits need the feature 'rejection', which the config does not list"
        )
    if torch.compiler.is_dynamo_compiling():
        drafted = Layout(draft_logits, guarded=False)
    else:
        draft_logits, drafted = pass_logits("draft_logits", draft_logits, out._seal or None)
    shape, vocab_size = drafted.shape, sampler.config.vocab_size
    if len(shape) != 3 or shape[:2] != (requests, width) or shape[2] < vocab_size:
        raise ValueError(
            f"draft_logits must be a tensor of shape [{requests}, {width}, {vocab_size}]"
        )
    if drafted.dtype not in (layout.dtype, torch.float32):
        raise ValueError(f"draft_logits have dtype {drafted.dtype}; give the logits' or float32")
    if drafted.device != layout.device:
        raise ValueError(f"draft_logits are on {drafted.device}, not on {layout.device}")
    return logits, layout, batch, draft_logits, out


def accept_drafts(batch: Batch, out: VerifyResult) -> VerifyResult:
    """Fill in `out` from `out.rows`: a request goes on for as long as its rows drew its drafts.

    The classical rule fits too, as its rows hold the draft if they accept it and never otherwise.
    A request whose rows lie outside the batch is INVALID.
    """
    drafts = batch.drafts
    assert drafts is not None and drafts.counts is not None and drafts.first_rows is not None
    width, rows = drafts.tokens.shape[1], batch.slots.shape[0]
    first, count = drafts.first_rows[:, None], drafts.counts[:, None]
    inside = (count >= 0) & (count <= width) & (first >= 0) & (first < rows - count)
    depth = torch.arange(width + 1, device=first.device)
    index = (first.clamp(0, rows) + depth).clamp(max=max(rows - 1, 0)).view(-1)

    def by_depth(by_row: Tensor) -> Tensor:
        by_row = by_row if rows else by_row.new_zeros(1)
        return by_row.index_select(0, index).view(-1, width + 1)

    tokens = by_depth(out.rows.tokens)
    status = by_depth(out.rows.status).masked_fill(~inside, Status.INVALID)
    drawn = (status == Status.OK) & (by_depth(batch.slots) != PADDING_SLOT)
    agrees = tokens == torch.nn.functional.pad(drafts.tokens, (0, 1))
    stops = (~(drawn & agrees & (depth < count))).int()
    reached = stops.cumsum(1, dtype=torch.int32) == stops
    with writing(out.tokens, out.counts, out.status):
        out.tokens.copy_(tokens.masked_fill(~(reached & drawn), -1))
        out.counts.copy_((reached & drawn).sum(1, dtype=torch.int32))
        out.status.copy_(status.masked_fill(~reached, Status.OK).amax(1))
    return out
