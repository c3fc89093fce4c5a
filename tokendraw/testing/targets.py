"""Decides which backends a test run covers, and on which device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .. import Backend, list_backends, plugin_errors, probe_backend
from ..interface.backend import ANY_DEVICE


@dataclass(frozen=True, kw_only=True)
class Target:
    """A backend on a device: the value of the `backend` fixture.

    Attributes:
        record: The backend as it was registered.
        device: Where to put the logits.
        unavailable: The probe's reason, or None if the backend can run.
        emulates: The name of the backend that this one stands in for, or None.
    """

    record: Backend
    device: str
    unavailable: str | None = None
    emulates: str | None = None

    @property
    def name(self) -> str:
        """What to pass as `backend=`."""
        return self.record.name

    @property
    def emulated(self) -> bool:
        return self.emulates is not None

    @property
    def label(self) -> str:
        """The name in test ids and reports, where an emulation must not pass for hardware."""
        if self.emulated and "emulated" not in self.name:
            return f"{self.name}-emulated"
        return self.name

    @property
    def marker(self) -> str:
        return marker_name(self.emulates or self.name)

    def declares(self, capability: str) -> bool:
        return capability in self.record.dtypes or capability in self.record.features


def marker_name(backend_name: str) -> str:
    return backend_name.replace("-", "_")


def default_targets(device: str | None = None) -> list[Target]:
    """Every backend, each unavailable one followed by its emulation if it has one."""
    targets = []
    for backend in list_backends():
        targets.append(_probe(backend, device))
        if targets[-1].unavailable and backend.emulation:
            targets.append(_probe(backend.emulation, None, emulates=backend.name))
    return targets


def named_target(name: str, device: str | None = None) -> Target:
    """Exactly this backend or emulation. Raises `ValueError` if there is none of that name."""
    names = []
    for backend in list_backends():
        names.append(backend.name)
        if backend.name == name:
            return _probe(backend, device)
        if backend.emulation:
            names.append(backend.emulation.name)
            if backend.emulation.name == name:
                return _probe(backend.emulation, device, emulates=backend.name)
    unknown = f"there is no backend {name!r}; choose from {', '.join(names)}"
    raise ValueError("; ".join([unknown, *plugin_errors().values()]))


def _probe(backend: Backend, device: str | None, emulates: str | None = None) -> Target:
    own = ["cpu" if kind == ANY_DEVICE else kind for kind in backend.device_types]
    devices: Sequence[str] = [device] if device else own
    reasons = []
    for candidate in devices:
        try:
            reason = probe_backend(backend, candidate)
        except ValueError as error:  # a vendor's device type, unknown to torch without its runtime
            reason = str(error)
        if reason is None:
            return Target(record=backend, device=candidate, emulates=emulates)
        reasons.append(reason)
    return Target(record=backend, device=devices[0], unavailable=reasons[0], emulates=emulates)
