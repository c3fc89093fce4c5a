"""The pluggy hooks through which backends arrive."""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

from .backend import Backend

PROJECT = "tokendraw"  # also the entry point group

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def tokendraw_backends() -> list[Backend]:  # type: ignore[empty-body]
    """Return this plugin's backends. Import nothing heavy and touch no device here."""


@hookspec
def tokendraw_modules(device_type: str) -> Mapping[type, Callable[[Any], Any]] | None:
    """Optional: this plugin's stand-ins for torch's convolutions and norms on a type of device.

    Each key is a class such as `torch.nn.LayerNorm`. Its value maps such a module to a
    replacement with parameters of the same names and shapes, or to None to leave it.
    """
