"""The part of a kernel's cache key that changes with any code or constant that it can take in."""

import hashlib
from functools import cache
from pathlib import Path

from ....interface import (
    admission,
    features,
    keys,
    limits,
    noise,
    orders,
    prf,
    result,
    slices,
    state,
)

# By the kernels.
_IMPORTED = admission, features, keys, limits, noise, orders, prf, result, slices, state


def sources() -> list[Path]:
    kernels = Path(__file__).parents[1] / "kernels"
    return [*sorted(kernels.rglob("*.py")), *(Path(str(module.__file__)) for module in _IMPORTED)]


@cache
def fingerprint() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources())).hexdigest()
