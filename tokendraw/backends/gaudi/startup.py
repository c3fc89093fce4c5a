"""What is checked on a device, once, before anything is drawn on it."""

import math
from functools import cache

import torch
from torch import Tensor

from ...interface.errors import BackendError
from .noise import exponential, mix, noise_keys, token_noise
from .runtime import Runtime
from .words import join, split

_COUNTERS = [[0, -1], [0, -0x5F3759DF], [0, 2**31 - 1], [0, 0x12345678]]  # seed, step, index
_KEYS = [
    [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
    [0x3CC2A698, 0x7BEC3A07, 0xEB1892AE, 0xE819A639],
]
_INDICES = [0, 1, 2**16 - 1, 2**20 - 1]
_HASHES = [
    [0x51564391, 0x1E503257, 0xEE8AD44B, 0xF35902EF],
    [0x799C2F07, 0xE4E60464, 0x55294A26, 0x6B364358],
]
_WORDS = [0, 2**20, 2**27, -(2**31), -1]
_EXPONENTIALS = [1.16415322e-10, 2.44170549e-4, 0.0317486984, 0.693147181, 22.8738570]
_TOKENS = 128
_FIRST_AND_LAST_NOISE = [0.387307699, 5.14939470, 0.661795847, 1.41786915]
_TOLERANCE = 5e-5  # two such errors still settle every pair of scores that is not a near-tie


@cache
def check_known_answers(runtime: Runtime, device: torch.device) -> None:
    """Raise `BackendError` unless the device computes the noise correctly in this mode."""

    def upload(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    with torch.inference_mode(False):
        keys = runtime.run(noise_keys, *(upload(column).view(-1, 1) for column in _COUNTERS))
        hashes, exponentials = runtime.run(_parts, keys, upload(_INDICES), upload(_WORDS))
        noise = runtime.run(token_noise, keys, _TOKENS).tolist()
    ends = [row[token] for row in noise for token in (0, -1)]
    for name, bits, words in (("Philox keys", keys, _KEYS), ("token hashes", hashes, _HASHES)):
        if (found := [[value % 2**32 for value in row] for row in bits.tolist()]) != words:
            raise _wrong(device, name, found, words)
    for name, values, due in (
        ("exponentials", exponentials.tolist(), _EXPONENTIALS),
        ("noise", ends, _FIRST_AND_LAST_NOISE),
    ):
        if not all(
            math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(values, due, strict=True)
        ):
            raise _wrong(device, name, values, due)


@cache
def holds_int64(runtime: Runtime, device: torch.device) -> bool:
    """Whether int64 has 64 bits here. Lazy mode and the first Gaudi narrow it in silence."""
    if runtime.lazy:
        return False
    root = torch.full((1,), 2**20, dtype=torch.int64, device=device)
    return ((root * root) >> 20).tolist() == [2**20]


def _parts(keys: Tensor, indices: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
    return join(mix(indices, split(keys[:, :1]), split(keys[:, 1:2]))), exponential(split(words))


def _wrong(device: torch.device, name: str, found: object, due: object) -> BackendError:
    return BackendError(
        f"{device} computes the wrong {name}: {found}, and not {due}; seeds would lose their "
        "text, so copy the logits to the CPU and sample there"
    )
