"""Offers the backend. tokendraw imports this to list names, so it loads nothing heavy."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

import tokendraw

if TYPE_CHECKING:
    import torch


def probe(device: torch.device) -> str | None:
    if find_spec("numpy") is None:  # NumPy plays the part of Acme's runtime
        return "numpy is not installed; run: pip install numpy"
    return None


def create(device: torch.device, config: tokendraw.SamplerConfig) -> tokendraw.Sampler:
    from .sampler import AcmeSampler

    return AcmeSampler(device, config)


@tokendraw.hookimpl
def tokendraw_backends() -> list[tokendraw.Backend]:
    return [
        tokendraw.Backend(
            name="acme",
            device_types=("cpu",),
            priority=60,
            probe=probe,
            create=create,
            features=("penalties", "logprobs"),  # `PortableSampler` has the code for them
        )
    ]
