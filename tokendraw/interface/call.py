"""The checks that every sampler makes before it launches anything."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .batch import Batch
from .config import LOGITS_DTYPES, SamplerConfig, require_feature
from .features import STATE_FEATURES
from .gate import Layout, apart_from, pass_batch, pass_logits, pass_out
from .memory import check_plain
from .result import SampleResult
from .sampler import Sampler

_Out = TypeVar("_Out")

_FIELD_FEATURES = {
    "logprobs": "logprobs",
    "logprob_token_ids": "logprobs",
    "grammar_mask": "grammar",
    "forced_tokens": "forcing",
    "watermark_skip": "watermark",
    "drafts": "speculation",
    "processors": "processors",
}


def check_logits(logits: object) -> None:
    """Raise `ValueError` unless `logits` is a dense tensor of rows."""
    if not isinstance(logits, Tensor):
        raise ValueError(f"logits must be a tensor, not {type(logits).__name__}")
    if logits.is_nested:
        raise ValueError("logits are a nested tensor; pass a dense one")
    if logits.is_meta:
        raise ValueError("logits are a meta tensor, which has no values")
    if logits.ndim != 2:
        raise ValueError(
            f"logits have shape {list(logits.shape)}, not [rows, vocabulary]; "
            "pass logits[None] for one row, or logits[:, -1] for the last position"
        )
    if logits.layout is not torch.strided:
        raise ValueError(f"logits have layout {logits.layout}; pass a dense tensor")


def check_logits_dtype(logits: Tensor) -> None:
    """For a call with no config: raise `ValueError` unless some config could list the dtype."""
    if logits.dtype not in LOGITS_DTYPES:
        raise ValueError(f"logits have dtype {logits.dtype}; give one of {LOGITS_DTYPES}")


def check_call(
    sampler: Sampler, logits: Tensor, batch: Batch, out: SampleResult | None
) -> SampleResult:
    """Check the arguments of `sample`, and return the result to fill: `out`, or a new one.

    Raises `ValueError` for a wrong type, shape, dtype or device, and for a tensor that has no
    values to read. Reads none of them. Code that takes addresses needs `admit_call`.
    """
    return admit_call(sampler, logits, batch, out)[3]


def admit_call(
    sampler: Sampler,
    logits: Tensor,
    batch: Batch,
    out: SampleResult | None,
    columns: int | None = None,
) -> tuple[Tensor, Layout, Batch, SampleResult]:
    """As `check_call`, and gives the logits and the batch to read in place of the caller's.

    `columns` is the least width of the logits, if they are a slice of the vocabulary.
    """
    if out is not None and not isinstance(out, SampleResult):
        raise ValueError(f"out must be a SampleResult, not {type(out).__name__}")
    logits, layout, batch = admit_inputs(sampler, logits, batch, out, out, columns)
    if out is None:
        out = SampleResult.empty(layout.shape[0], sampler.device, sampler.config)
        check_allocated(out.tokens, layout)
    return logits, layout, batch, out


def admit_inputs(
    sampler: Sampler,
    logits: Tensor,
    batch: Batch,
    out: object,
    out_rows: SampleResult | None,
    columns: int | None = None,
) -> tuple[Tensor, Layout, Batch]:
    """`out_rows` is the part of `out` that goes by row."""
    config, device = sampler.config, sampler.device
    if is_dynamo_compiling():  # its tensors have no memory yet
        _check_logits_fit(config, device, logits, columns)
        _check_batch(config, device, logits.shape[0], batch)
        if out_rows is not None:
            _check_out(config, device, logits.shape[0], out_rows)
        return logits, Layout(logits, guarded=False), batch
    filled = None if out is None else pass_out(out)
    logits, layout = pass_logits("logits", logits, filled)
    passed, seal = pass_batch(batch)
    call = (config, device, layout, seal.token)
    if seal.fits != call:
        shape = layout.shape
        if not (
            len(shape) == 2
            and shape[0] <= config.max_rows
            and shape[1] >= config.vocab_size
            and layout.dtype in config.dtypes
            and layout.device == device
        ):
            _check_logits_fit(config, device, logits, columns)
        _check_batch(config, device, shape[0], passed)
        if columns is None:
            seal.fits = call
    batch._agree(config)
    if filled is not None and filled.fits != call:
        _check_out(config, device, layout.shape[0], out_rows)  # type: ignore[arg-type]
        passed = apart_from(filled, passed, seal)
        if passed is batch:
            filled.fits = call
    return logits, layout, passed


def check_allocated(tokens: Tensor, layout: Layout) -> None:
    """Under a mode or a transform, even a tensor of our own may have no memory."""
    if layout.addressed:
        try:
            if type(tokens) is Tensor and tokens.data_ptr():
                return
        except RuntimeError:
            pass
        check_plain("a new result", tokens)


def outside_graph(method: Callable[..., _Out], *args: Any, **kwargs: Any) -> _Out:
    """For code that takes addresses, when `torch.compile` meets it: traced tensors have none."""
    return torch.compiler.disable(method)(*args, **kwargs)


def _check_logits_fit(
    config: SamplerConfig, device: torch.device, logits: Tensor, least_columns: int | None
) -> None:
    check_logits(logits)
    rows, columns = logits.shape
    if logits.dtype not in config.dtypes:
        raise ValueError(f"logits have dtype {logits.dtype}; the config lists {config.dtypes}")
    if logits.device != device:
        raise ValueError(f"logits are on {logits.device}, but the sampler is on {device}")
    if columns < (config.vocab_size if least_columns is None else least_columns):
        raise ValueError(
            f"logits have {columns} columns, fewer than vocab_size={config.vocab_size}; "
            "pass whole rows, or create the sampler with this model's vocab_size"
        )
    if rows > config.max_rows:
        raise ValueError(f"logits have {rows} rows, more than max_rows={config.max_rows}")


def _check_batch(config: SamplerConfig, device: torch.device, rows: int, batch: Batch) -> None:
    if not isinstance(batch, Batch):
        raise ValueError(f"batch must be a Batch, not {type(batch).__name__}")
    _check_rows("batch", batch.slots, rows, device)
    if batch.seed.shape[0] > config.max_requests:
        raise ValueError(
            f"batch has settings for {batch.seed.shape[0]} slots, "
            f"more than max_requests={config.max_requests}"
        )
    _check_features(config, batch)


def _check_out(config: SamplerConfig, device: torch.device, rows: int, out: SampleResult) -> None:
    _check_rows("out", out.tokens, rows, device)
    if config.features or out.logprobs or out.masks:
        _check_reports(config, out)


def _check_features(config: SamplerConfig, batch: Batch) -> None:
    for name, feature in _FIELD_FEATURES.items():
        if getattr(batch, name) is not None and feature not in config.features:
            require_feature(config, feature, name)
    if batch.state is None:
        if not STATE_FEATURES.isdisjoint(config.features):
            needing = sorted(STATE_FEATURES.intersection(config.features))
            raise ValueError(f"the features {needing} need a batch from a RequestTable")
    elif batch.state.config is not config and batch.state.config != config:
        raise ValueError("the batch's table and the sampler were made with different configs")
    if batch.grammar_mask is not None and batch.grammar_mask.shape[1] * 32 < config.vocab_size:
        raise ValueError(
            f"grammar_mask has {batch.grammar_mask.shape[1]} words a row, "
            f"too few for vocab_size={config.vocab_size}"
        )
    named = batch.logprob_token_ids
    if named is not None and named.shape[1] != config.max_logprob_token_ids:
        raise ValueError(
            f"logprob_token_ids has {named.shape[1]} columns, "
            f"not max_logprob_token_ids={config.max_logprob_token_ids}"
        )
    if batch.drafts is not None and (width := batch.drafts.tokens.shape[1]) > config.max_drafts:
        raise ValueError(f"drafts are {width} wide, more than max_drafts={config.max_drafts}")


def _check_reports(config: SamplerConfig, out: SampleResult) -> None:
    features, logprobs, masks = config.features, out.logprobs, out.masks
    found = (
        logprobs and (logprobs.top.shape[1], logprobs.named.shape[1], logprobs.entropy is not None),
        masks and (masks.vocab_size, masks.token_ids.shape[1], masks.packed.shape[1]),
    )
    logprobs_due = (config.max_logprobs, config.max_logprob_token_ids, "entropy" in features)
    vocab_size = config.vocab_size
    masks_due = (vocab_size, min(config.mask_width, vocab_size), -(-vocab_size // 8))
    if found != (
        logprobs_due if "logprobs" in features else None,
        masks_due if "masks" in features else None,
    ):
        raise ValueError(
            "out's logprobs or masks do not fit the config; "
            "make it with SampleResult.empty(rows, device, config)"
        )


def _check_rows(name: str, by_row: Tensor, rows: int, device: torch.device) -> None:
    if by_row.shape[0] != rows:
        raise ValueError(f"{name} has {by_row.shape[0]} rows, but logits have {rows}")
    if by_row.device != device:
        raise ValueError(f"{name} is on {by_row.device}, but the sampler is on {device}")
