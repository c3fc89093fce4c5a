"""Patches the V2 runner, as it is imported. It builds its samplers through these names."""

from typing import Any

from .v2_rejection import TokendrawRejectionSampler
from .v2_sampler import TokendrawSampler
from .v2_watermark import TokendrawWatermarkSampler


def patch(module: Any) -> None:
    module.Sampler = TokendrawSampler
    module.GPUWatermarkSampler = TokendrawWatermarkSampler
    module.RejectionSampler = TokendrawRejectionSampler
