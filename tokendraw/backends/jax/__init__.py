"""Passes tensors to `tokendraw.jax.sample`, so that the conformance suite can check it.

Like a vendor's package, it keeps to the names in docs/public.md.
"""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from tokendraw import Backend, hookimpl, list_backends, probe_backend

if TYPE_CHECKING:
    import torch

    from tokendraw import Sampler, SamplerConfig

_OLDEST_JAX = (0, 10)
_REMEDY = "with Python 3.11 or later, run: pip install 'jax>=0.10'"


def _probe(device: torch.device) -> str | None:
    """It does not import jax, which is slow and takes hold of the accelerator."""
    try:
        found = version("jax")
    except PackageNotFoundError:
        return f"jax is not installed; {_REMEDY}"
    if tuple(map(int, found.split(".")[:2])) < _OLDEST_JAX:
        return f"jax {found} is too old; {_REMEDY}"
    if device.type == "meta":
        return "a meta tensor has no values to pass to JAX"
    # Torch reads the requests, so this is no fallback for a device that torch cannot use.
    portable = (backend for backend in list_backends() if backend.name == "portable")
    return next((probe_backend(backend, device) for backend in portable), None)


def _create(device: torch.device, config: SamplerConfig) -> Sampler:
    from .sampler import JaxSampler

    return JaxSampler(device, config)


@hookimpl
def tokendraw_backends() -> list[Backend]:
    return [
        Backend(
            name="jax",
            device_types=("*",),
            priority=5,  # under `portable`, which serves every device, so it is used only by name
            probe=_probe,
            create=_create,
            features=("penalties", "bias", "grammar", "logprobs"),
        )
    ]
