"""Compiles through numba's disk cache, and keeps damaged files in it from being loaded."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from ...interface.errors import BackendError
from ...interface.notice import compiling
from .simd.native import IS_TESTED, NEWEST_TESTED, OPTIONS

# All that can end up in a kernel. A test holds these to the kernels' imports.
_FOLDERS = ("simd", "kernels", "stages", "slices")
_CONSTANTS = (
    *("admission", "batch", "features", "keys", "limits", "noise", "orders", "params"),
    *("prf", "result", "slices", "state", "watermark"),
)


def compile_cached(compiler: Any, function: Callable[..., Any], name: str, **options: bool) -> Any:
    # numba names cache files after the function, and watches only the file that defines it.
    stem = function.__qualname__ = f"{name}_{_source_digest()}"
    source = inspect.signature(function)
    result = numba.void if source.return_annotation is None else numba.int64
    signature = result(*[numba.int64] * len(source.parameters))
    try:
        folder = Path(FunctionCache(function).cache_path)
        # numba would run whatever bytes a file holds, so a checksum stands beside the files.
        record = folder / f"{stem}.sha256"
        recorded = record.read_bytes() if record.exists() else b""
        if recorded != _checksum(folder, stem):
            for file in _files(folder, stem):
                file.unlink(missing_ok=True)
        compiled = _compile(compiler, function, signature, options | {"cache": True})
    except Exception:  # no writable folder, a full disk, or a file that changed meanwhile
        return _compile_uncached(compiler, function, signature, options)
    with suppress(OSError):
        if (checksum := _checksum(folder, stem)) != recorded:
            record.write_bytes(checksum)
    return compiled


def _compile(
    compiler: Any, function: Callable[..., Any], signature: Any, options: dict[str, bool]
) -> Any:
    with compiling("cpu"):
        if not IS_TESTED:
            return compiler(signature, **OPTIONS, **options)(function)
        from .simd.compiler import entry_point

        return entry_point(compiler, function, signature, **OPTIONS, **options)


def _compile_uncached(
    compiler: Any, function: Callable[..., Any], signature: Any, options: dict[str, bool]
) -> Any:
    try:
        return _compile(compiler, function, signature, options)
    except Exception as error:
        raise BackendError(
            f"numba {numba.__version__} cannot compile tokendraw's kernels "
            f"({type(error).__name__}); install numba {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}, "
            "or set TOKENDRAW_BACKEND=portable"
        ) from error


def _files(folder: Path, stem: str) -> list[Path]:
    """A function's index files and data files."""
    return sorted(folder.glob(f"*.{stem}-*.nb[ic]"))


def _checksum(folder: Path, stem: str) -> bytes:
    digest = hashlib.sha256()
    for file in _files(folder, stem):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest().encode()


def hashed_files() -> list[Any]:
    package = files("tokendraw")
    own = (file for name in _FOLDERS for file in (package / "backends" / "cpu" / name).iterdir())
    sources = [file for file in own if file.name.endswith(".py")]
    return sorted(sources + [package / "interface" / f"{name}.py" for name in _CONSTANTS], key=str)


@cache
def _source_digest() -> str:
    """Changes with any code or constant that the kernels can take in."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in hashed_files())).hexdigest()[:16]
