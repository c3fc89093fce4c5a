"""The contract in its most readable form: float64 and a full sort."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...interface.backend import ANY_DEVICE, Backend
from ...interface.hooks import hookimpl

if TYPE_CHECKING:
    import torch

    from ...interface.config import SamplerConfig
    from ...interface.sampler import Sampler

_FEATURES = (
    *("penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters", "orders"),
    *("thinking_message", "dry_sequences", "xtc_spared", "custom_orders"),
    *("logprobs", "vllm_logprobs", "entropy", "masks", "watermark", "speculation", "rejection"),
    "processors",
)


def _probe(device: torch.device) -> str | None:
    from ...interface.tensors import probe_torch

    return probe_torch(device)


def _create(device: torch.device, config: SamplerConfig) -> Sampler:
    from .sampler import ReferenceSampler

    return ReferenceSampler(device, config)


@hookimpl
def tokendraw_backends() -> list[Backend]:
    return [
        Backend(
            name="reference",
            device_types=(ANY_DEVICE,),
            priority=0,
            probe=_probe,
            create=_create,
            features=_FEATURES,
        )
    ]
