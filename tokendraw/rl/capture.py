"""Sampling masks in fixed, request-major slots, from processed logits or from a verification."""

import torch
from torch import Tensor

from ..interface.batch import Batch
from ..interface.call import check_allocated, check_logits, check_logits_dtype, outside_graph
from ..interface.checks import check_integer
from ..interface.gate import pass_batch, pass_logits, pass_result
from ..interface.limits import MAX_DRAFTS, MAX_VOCAB_SIZE
from ..interface.masks import SamplingMasks, write_masks
from ..interface.memory import readable
from ..interface.tensors import leading_size
from ..interface.verification import VerifyResult
from ..registry.operations import operations_backend

_CHUNK_LOGITS = 2**22  # bounds the temporaries of the torch ops


@torch.no_grad()
def masks_from_logits(
    logits: Tensor,
    *,
    width: int = 256,
    vocab_size: int | None = None,
    first_rows: Tensor | None = None,
    counts: Tensor | None = None,
    rows_per_request: int = 1,
    backend: str | None = None,
) -> SamplingMasks:
    """The finite entries of each row of `logits`. Nothing is read back from the device.

    Args:
        width: How many ids a mask lists before its bitmask takes over.
        vocab_size: Columns at or past it are padding. By default there is none.
        first_rows: Integers [requests]: each request's first row of `logits`. By default each row
            is a request.
        counts: Integers [requests]: how many tokens each committed. Its other slots have count 0,
            as has a slot whose row lies outside `logits`.
        rows_per_request: How many slots each request gets.
        backend: Forces a backend, as in `create_sampler`.
    """
    if torch.compiler.is_dynamo_compiling():
        slots = {"first_rows": first_rows, "counts": counts, "rows_per_request": rows_per_request}
        return outside_graph(
            masks_from_logits, logits, width=width, vocab_size=vocab_size, backend=backend, **slots
        )
    logits, layout = pass_logits("logits", logits)
    check_logits(logits)
    check_logits_dtype(logits)
    (rows, columns), device = logits.shape, logits.device
    vocab_size = columns if vocab_size is None else vocab_size
    vocab_size = check_integer("vocab_size", vocab_size, 1, min(columns, MAX_VOCAB_SIZE))
    width = check_integer("width", width, 0, MAX_VOCAB_SIZE)
    rows_per_request = check_integer("rows_per_request", rows_per_request, 1, MAX_DRAFTS + 1)
    if first_rows is not None and counts is not None:
        _check_runs(first_rows, counts, device)
        first_rows, counts = readable("first_rows", first_rows), readable("counts", counts)
        sources = _source_rows(first_rows, counts, rows_per_request, rows)
    elif first_rows is None and counts is None and rows_per_request == 1:
        sources = torch.arange(rows, device=device)
    else:
        raise ValueError("slots need both first_rows and counts")
    find_masks = operations_backend(device, backend).find_masks or _find_with_torch
    masks = SamplingMasks.empty(len(sources), device, vocab_size, width, rows_per_request)
    if len(sources):
        check_allocated(masks.counts, layout)
        find_masks(logits.detach() if rows else logits.new_zeros(1, columns), sources, masks)
    return masks


def committed_masks(batch: Batch, result: VerifyResult) -> SamplingMasks:
    """A slot for each entry of `result.tokens`, with count 0 where that entry is -1."""
    if not isinstance(result, VerifyResult) or result.rows.masks is None:
        raise ValueError("result must be a VerifyResult from a config that lists 'masks'")
    if not torch.compiler.is_dynamo_compiling():
        (batch, _), result = pass_batch(batch), pass_result(result)
    masks = result.rows.masks
    assert masks is not None
    drafts, rows = batch.drafts, len(masks.counts)
    if (
        drafts is None
        or drafts.first_rows is None
        or ((len(drafts.first_rows), len(batch.slots)) != (len(result.counts), rows))
    ):
        raise ValueError("batch must be the one that was verified")
    slots = result.tokens.shape[1]
    sources = _source_rows(drafts.first_rows, result.counts, slots, rows)
    index, unused = sources.clamp(min=0), sources < 0
    return SamplingMasks(
        counts=masks.counts.index_select(0, index).masked_fill_(unused, 0),
        token_ids=masks.token_ids.index_select(0, index).masked_fill_(unused[:, None], -1),
        packed=masks.packed.index_select(0, index).masked_fill_(unused[:, None], 0),
        vocab_size=masks.vocab_size,
        rows_per_request=slots,
    )


def _check_runs(first_rows: Tensor, counts: Tensor, device: torch.device) -> None:
    for name, tensor in (("first_rows", first_rows), ("counts", counts)):
        leading_size(name, tensor)
        if tensor.dtype not in (torch.int32, torch.int64) or tensor.shape != first_rows.shape[:1]:
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}; "
                f"it must be int32 or int64 [{len(first_rows)}], one for each request"
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but logits are on {device}")


def _source_rows(first_rows: Tensor, counts: Tensor, slots: int, rows: int) -> Tensor:
    """int64 [requests * slots]: the row that each slot shows, or -1."""
    slot, first = torch.arange(slots, device=first_rows.device), first_rows[:, None].long()
    used = (slot < counts[:, None]) & (first >= 0) & (first < rows - slot)
    return (first + slot).masked_fill(~used, -1).flatten()


def _find_with_torch(logits: Tensor, sources: Tensor, masks: SamplingMasks) -> None:
    size = max(1, _CHUNK_LOGITS // masks.vocab_size)
    parts = (
        tensor.split(size) for tensor in (sources, masks.counts, masks.token_ids, masks.packed)
    )
    for rows, *out in zip(*parts, strict=True):
        finite = logits[:, : masks.vocab_size].index_select(0, rows.clamp(min=0)).isfinite()
        write_masks(finite & (rows[:, None] >= 0), *out)
