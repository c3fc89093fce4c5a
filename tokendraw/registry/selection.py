"""Chooses a backend for a device, and creates its sampler."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

from ..interface.backend import Backend
from ..interface.errors import BackendError, BackendWarning
from ..interface.features import LIBRARY_FEATURES
from .discovery import describe, list_backends, plugin_errors, with_emulations

if TYPE_CHECKING:
    import torch

    from ..interface.config import SamplerConfig
    from ..interface.sampler import Sampler

FORCING_VARIABLE = "TOKENDRAW_BACKEND"

_warned: dict[str, object] = {}


def probe_backend(
    backend: Backend, device: str | torch.device, config: SamplerConfig | None = None
) -> str | None:
    """Why `backend` cannot serve this device and config, or None if it can."""
    from ..interface.config import dtype_name
    from ..interface.tensors import parse_device

    device = parse_device(device)
    if not backend.serves(device.type):
        return f"it runs on {' and '.join(backend.device_types)}, not on {device.type}"
    if config is not None:
        lacking = [
            name for name in config.features if name not in (*backend.features, *LIBRARY_FEATURES)
        ]
        lacking += [name for name in map(dtype_name, config.dtypes) if name not in backend.dtypes]
        if lacking:
            return f"it does not support {', '.join(lacking)}, which the config lists"
    try:
        reason = backend.probe(device)
    except (Exception, SystemExit) as error:
        return f"its probe raised {describe(error)}"
    if reason is not None and not (isinstance(reason, str) and reason):
        return f"its probe returned {reason!r}, and not a reason or None"
    return reason


def select_backend(
    device: str | torch.device, config: SamplerConfig | None = None, *, backend: str | None = None
) -> Backend:
    """The backend that `create_sampler` would use.

    That is the one named by `backend` or else by `TOKENDRAW_BACKEND`, or else the available one
    of highest priority. Raises `BackendError`, with the reasons, if there is none.
    """
    from ..interface.tensors import parse_device

    device = parse_device(device)
    if backend is not None:
        return _forced(backend, f"backend {backend!r}", device, config)
    if name := os.environ.get(FORCING_VARIABLE, "").strip():
        return _forced(name, f"backend {name!r} (from {FORCING_VARIABLE})", device, config)
    passed_over: list[str] = []
    for candidate in list_backends():
        if not candidate.serves(device.type):
            continue
        if reason := probe_backend(candidate, device, config):
            passed_over.append(f"{candidate.name}: {reason}")
            continue
        if passed_over:
            _warn_once(
                f"falling back to backend {candidate.name!r} on {device.type}, which may be "
                f"slower ({'; '.join(passed_over)})"
            )
        return candidate
    raise BackendError(f"no backend can sample on {device} ({'; '.join(passed_over)})")


def create_sampler(
    device: str | torch.device, config: SamplerConfig, *, backend: str | None = None
) -> Sampler:
    """A new sampler from the backend that `select_backend` picks. It shares no state."""
    from ..interface.config import SamplerConfig
    from ..interface.processors import with_processors
    from ..interface.tensors import concrete_device

    if not isinstance(config, SamplerConfig):
        raise ValueError(f"config must be a SamplerConfig, not {type(config).__name__}")
    sampler = select_backend(device, config, backend=backend).create(
        concrete_device(device), config
    )
    return with_processors(sampler) if "processors" in config.features else sampler


def preferred_backend(device: torch.device, backend: str | None) -> Backend | None:
    """As `select_backend`, but with no warning of a fallback, and None if no backend serves."""
    if backend is not None or os.environ.get(FORCING_VARIABLE, "").strip():
        return select_backend(device, backend=backend)
    serving = (one for one in list_backends() if one.serves(device.type))
    return next((one for one in serving if probe_backend(one, device) is None), None)


def _forced(name: str, label: str, device: torch.device, config: SamplerConfig | None) -> Backend:
    backends = list_backends()
    for backend in with_emulations(backends):
        if backend.name == name:
            if reason := probe_backend(backend, device, config):
                raise BackendError(f"{label} is unavailable on {device}: {reason}")
            return backend
    known = ", ".join(backend.name for backend in backends)
    raise BackendError(
        "; ".join([f"there is no {label}; choose from {known}", *plugin_errors().values()])
    )


def _warn_once(message: str) -> None:
    ticket = object()
    if _warned.setdefault(message, ticket) is ticket:  # atomic, so that one thread warns
        warnings.warn(message, BackendWarning, stacklevel=4)
