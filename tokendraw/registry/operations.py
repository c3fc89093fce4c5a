"""Finds who does the operations that a backend may speed up, and that torch ops do otherwise."""

from collections.abc import Callable

import torch

from ..interface.backend import Backend
from ..interface.config import SamplerConfig
from ..interface.slices import SliceOperations
from .discovery import portable_backend
from .selection import preferred_backend


def operations_backend(
    device: torch.device, backend: str | None, config: SamplerConfig | None = None
) -> Backend:
    """The record to take `commit`, `find_masks` and `_admit` from. Each may be None."""
    return _fit_for(preferred_backend(device, backend), config)


def find_slices(
    backend: Backend, config: SamplerConfig
) -> Callable[[torch.device, SamplerConfig, int, int], SliceOperations]:
    slices = _fit_for(backend, config).slices or portable_backend().slices
    assert slices is not None
    return slices


def _fit_for(backend: Backend | None, config: SamplerConfig | None) -> Backend:
    """No kernel can call a user's `prf`, so such a config gets torch ops throughout."""
    if backend is None or (config is not None and config.has_own_prf):
        return portable_backend()
    return backend
