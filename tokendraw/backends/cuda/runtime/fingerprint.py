"""The part of a kernel's cache key that changes with any code or constant that it can take in."""

import hashlib
from functools import cache
from pathlib import Path

# The modules of `interface` that the kernels import, and those that they take constants from.
_IMPORTED = "admission features keys limits noise orders params prf result slices state"


def sources() -> list[Path]:
    cuda = Path(__file__).parents[1]
    imported = [cuda.parents[1] / "interface" / f"{name}.py" for name in _IMPORTED.split()]
    return [*sorted(cuda.glob("kernels/**/*.py")), *imported]


@cache
def fingerprint() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources())).hexdigest()
