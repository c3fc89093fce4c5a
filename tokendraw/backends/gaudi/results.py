"""Allocates results whose masks are uint8 only as a view: no operation is known to take uint8."""

from dataclasses import replace

import torch

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.masks import SamplingMasks
from ...interface.result import SampleResult
from ...interface.verification import VerifyResult


def sample_result(rows: int, device: torch.device, config: SamplerConfig) -> SampleResult:
    return _with_masks(SampleResult.empty(rows, device, _without_masks(config)), config)


def verify_result(batch: Batch, config: SamplerConfig) -> VerifyResult:
    result = VerifyResult.empty(batch, _without_masks(config))
    return replace(result, rows=_with_masks(result.rows, config))


def _without_masks(config: SamplerConfig) -> SamplerConfig:
    return replace(config, features=[name for name in config.features if name != "masks"])


def _with_masks(result: SampleResult, config: SamplerConfig) -> SampleResult:
    def empty(dtype: torch.dtype, *width: int) -> torch.Tensor:
        return torch.empty(len(result.tokens), *width, dtype=dtype, device=result.tokens.device)

    masks = SamplingMasks(
        counts=empty(torch.int32),
        token_ids=empty(torch.int32, min(config.mask_width, config.vocab_size)),
        packed=empty(torch.int8, -(-config.vocab_size // 8)).view(torch.uint8),
        vocab_size=config.vocab_size,
    )
    return replace(result, masks=masks)
