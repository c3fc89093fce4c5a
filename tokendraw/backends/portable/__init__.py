"""Plain torch ops, for any device that has no backend of its own, and for vendors to extend."""

from __future__ import annotations

from functools import wraps
from typing import TYPE_CHECKING

from ...interface.backend import ANY_DEVICE, Backend
from ...interface.hooks import hookimpl
from ...interface.lazy import lazy_names

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch

    from ...interface.config import SamplerConfig
    from ...interface.sampler import Sampler
    from ...interface.scoring import ScoreOperations
    from ...interface.slices import SliceOperations
    from .chunk import Chunk
    from .sampler import PortableSampler

    Create = Callable[[torch.device, SamplerConfig], Sampler]

__all__ = ["Chunk", "PortableSampler"]

__getattr__ = lazy_names(__name__, {"Chunk": ".chunk", "PortableSampler": ".sampler"})

_FEATURES = (
    *("penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters", "orders"),
    *("thinking_message", "dry_sequences", "xtc_spared", "custom_orders"),
    *("logprobs", "vllm_logprobs", "entropy", "masks", "watermark", "speculation", "rejection"),
)


def _probe(device: torch.device) -> str | None:
    from ...interface.tensors import probe_torch

    return probe_torch(device)


def _create(device: torch.device, config: SamplerConfig) -> Sampler:
    from .sampler import PortableSampler

    return PortableSampler(device, config)


def _scoring() -> ScoreOperations:
    from .scoring import TorchScoring

    return TorchScoring()


def _slices(device: torch.device, config: SamplerConfig, start: int, stop: int) -> SliceOperations:
    from .slices import TorchSlice

    return TorchSlice(device, config, start, stop)


def unless_own_prf(create: Create) -> Create:
    """For a backend of compiled kernels: a config with a user's `prf` gets this sampler instead.

    It is part of `Backend.create`, and not of the registry, as anyone may call that directly.
    """

    @wraps(create)  # pickle finds it by the name that it takes over
    def chosen(device: torch.device, config: SamplerConfig) -> Sampler:
        return (_create if config.has_own_prf else create)(device, config)

    return chosen


@hookimpl
def tokendraw_backends() -> list[Backend]:
    return [
        Backend(
            name="portable",
            device_types=(ANY_DEVICE,),
            priority=10,
            probe=_probe,
            create=_create,
            features=_FEATURES,
            slices=_slices,
            scoring=_scoring,
        )
    ]
