"""The checks that every sampler makes before it launches anything."""

import torch
from torch import Tensor

from .batch import Batch
from .config import LOGITS_DTYPES, SamplerConfig, require_feature
from .features import STATE_FEATURES
from .result import SampleResult
from .sampler import Sampler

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
    # The records are frozen, so each remembers what it was last found to fit.
    call = (config, device, rows)
    if getattr(batch, "_fits_as_batch", None) != call:
        _check_batch(config, device, rows, batch)
        _remember(batch, "_fits_as_batch", call)
    if out is None:
        return SampleResult.empty(rows, device, config)
    if getattr(out, "_fits_as_out", None) != call:
        _check_out(config, device, rows, out)
        _remember(out, "_fits_as_out", call)
    return out


class _Fit(tuple):
    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()  # a record's pickle must not hold the config, with its watermark's key


def _remember(record: object, name: str, call: tuple[object, ...]) -> None:
    if not torch.compiler.is_compiling():
        vars(record)[name] = _Fit(call)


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
    if not isinstance(out, SampleResult):
        raise ValueError(f"out must be a SampleResult, not {type(out).__name__}")
    _check_rows("out", out.tokens, rows, device)
    if config.features or out.logprobs or out.masks:
        _check_reports(config, out)


def _check_features(config: SamplerConfig, batch: Batch) -> None:
    for name, feature in _FIELD_FEATURES.items():
        if getattr(batch, name) is not None:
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
        masks and (masks.vocab_size, masks.token_ids.shape[1]),
    )
    logprobs_due = (config.max_logprobs, config.max_logprob_token_ids, "entropy" in features)
    masks_due = (config.vocab_size, min(config.mask_width, config.vocab_size))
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
