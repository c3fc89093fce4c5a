"""The checks that every sampler makes before it launches anything."""

import torch
from torch import Tensor

from .batch import Batch
from .result import SampleResult
from .sampler import Sampler


def check_logits(logits: object) -> None:
    """Raise `ValueError` unless `logits` is a dense tensor of rows."""
    if not isinstance(logits, Tensor):
        raise ValueError(f"logits must be a tensor, not {type(logits).__name__}")
    if logits.ndim != 2:
        raise ValueError(
            f"logits have shape {list(logits.shape)}, not [rows, vocabulary]; "
            "pass logits[None] for one row, or logits[:, -1] for the last position"
        )
    if logits.layout is not torch.strided:
        raise ValueError(f"logits have layout {logits.layout}; pass a dense tensor")


def check_call(
    sampler: Sampler, logits: Tensor, batch: Batch, out: SampleResult | None
) -> SampleResult:
    """Check the arguments of `sample`, and return the result to fill: `out`, or a new one.

    Raises `ValueError` for a wrong type, shape, dtype or device. Reads no tensor's values.
    """
    config, device = sampler.config, sampler.device
    check_logits(logits)
    rows, columns = logits.shape
    if logits.dtype not in config.dtypes:
        raise ValueError(f"logits have dtype {logits.dtype}; the config lists {config.dtypes}")
    if logits.device != device:
        raise ValueError(f"logits are on {logits.device}, but the sampler is on {device}")
    if columns < config.vocab_size:
        raise ValueError(
            f"logits have {columns} columns, fewer than vocab_size={config.vocab_size}; "
            "pass whole rows, or create the sampler with this model's vocab_size"
        )
    if rows > config.max_rows:
        raise ValueError(f"logits have {rows} rows, more than max_rows={config.max_rows}")
    if not isinstance(batch, Batch):
        raise ValueError(f"batch must be a Batch, not {type(batch).__name__}")
    _check_rows("batch", batch.slots, rows, device)
    if batch.seed.shape[0] > config.max_requests:
        raise ValueError(
            f"batch has settings for {batch.seed.shape[0]} slots, "
            f"more than max_requests={config.max_requests}"
        )
    if out is None:
        return SampleResult.empty(rows, device)
    if not isinstance(out, SampleResult):
        raise ValueError(f"out must be a SampleResult, not {type(out).__name__}")
    _check_rows("out", out.tokens, rows, device)
    return out


def _check_rows(name: str, by_row: Tensor, rows: int, device: torch.device) -> None:
    if by_row.shape[0] != rows:
        raise ValueError(f"{name} has {by_row.shape[0]} rows, but logits have {rows}")
    if by_row.device != device:
        raise ValueError(f"{name} is on {by_row.device}, but the sampler is on {device}")
