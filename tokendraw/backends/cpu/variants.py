"""Compiles each entry point once a process, through numba's disk cache.

There is one resolver, and one reader for each dtype. All else is a run-time value.
"""

import hashlib
import inspect
import pickle
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numba
import torch

from ... import interface
from ...interface.config import dtype_name
from . import kernels
from .kernels.entry import sample_rows
from .kernels.native import OPTIONS
from .kernels.scan import FORMATS, reader_source

# No writable folder, a full disk, or a damaged file.
_CACHE_FAULTS = (RuntimeError, OSError, EOFError, pickle.UnpicklingError)


class Reader(NamedTuple):
    """The C functions through which the resolver sees logits of one dtype."""

    scan: Any
    read_group: Any


@cache
def resolver() -> Callable[..., None]:
    return _compile(numba.njit, sample_rows, "resolve", nogil=True)


@cache
def reader(dtype: torch.dtype) -> Reader:
    name = dtype_name(dtype)
    scan, read_group = reader_source(*FORMATS[name])
    return Reader(
        scan=_compile(numba.cfunc, scan, f"scan_{name}"),
        read_group=_compile(numba.cfunc, read_group, f"read_group_{name}"),
    )


def _compile(compiler: Any, function: Callable[..., Any], name: str, **options: bool) -> Any:
    # numba names cache files after the function, and watches only the file that defines it.
    function.__qualname__ = f"{name}_{_source_digest()}"
    source = inspect.signature(function)
    result = numba.void if source.return_annotation is None else numba.int64
    signature = result(*[numba.int64] * len(source.parameters))
    try:
        return compiler(signature, cache=True, **OPTIONS, **options)(function)
    except _CACHE_FAULTS:
        return compiler(signature, **OPTIONS, **options)(function)


@cache
def _source_digest() -> str:
    """Changes with any code or constant that the kernels can take in."""
    digest = hashlib.sha256()
    for package in (kernels, interface):
        for file in sorted(files(package).iterdir(), key=lambda file: file.name):
            if file.name.endswith(".py"):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
