from ...interface.backend import Backend
from ...interface.hooks import hookimpl


@hookimpl
def tokendraw_backends() -> list[Backend]:
    return []
