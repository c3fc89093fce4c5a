"""What tokendraw raises and warns with, beside `ValueError` for a bad argument."""


class BackendError(RuntimeError):
    """No backend, or not the one asked for, can serve this device and config."""


class BackendWarning(UserWarning):
    """A plugin was left out, or a slower backend stands in for a tuned one."""


class SamplingError(ValueError):
    """Some rows of a result hold no real draw. `rows` maps each of them to its status."""

    def __init__(self, message: str, rows: dict[int, int] | None = None) -> None:
        super().__init__(message)
        self.rows = rows or {}


class TableFullError(ValueError):
    """Every slot of a `RequestTable` is taken. The request may be added once one is removed."""
