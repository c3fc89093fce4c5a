"""The pluggy hooks through which backends arrive."""

import pluggy

from .backend import Backend

PROJECT = "tokendraw"  # also the entry point group

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def tokendraw_backends() -> list[Backend]:  # type: ignore[empty-body]
    """Return this plugin's backends. Import nothing heavy and touch no device here."""
