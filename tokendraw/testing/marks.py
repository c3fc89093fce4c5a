"""The watermark's known answers, and its noise once more in NumPy, for tests of any backend."""

import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from . import oracle

VECTORS: dict[str, Any] = json.loads(
    files("tokendraw.testing").joinpath("watermark_vectors.json").read_text(encoding="utf-8")
)


def uniforms(key: int, context: Sequence[int], tokens: Sequence[int]) -> oracle.Reals:
    high, low = divmod(key, 2**32)
    state = [0x574D4358, len(context), 0, 0]
    for start in range(0, len(context), 4):
        block = [token % 2**32 for token in context[start : start + 4]]
        block += [0xFFFFFFFF - index for index in range(len(block), 4)]
        counter = [word ^ token for word, token in zip(state, block, strict=True)]
        state = [int(word[0]) for word in oracle.philox(counter, (low ^ start, high))]
    call, place = np.divmod(tokens, 4)
    words = oracle.philox((call, *state[:3]), (low ^ state[3], high ^ 0x574D544B))
    return (((np.choose(place, words) >> 8) + 1) / (2**24 + 1)).astype(np.float32).astype(float)


def derived_key(key: int, label: bytes) -> int:
    return int(hashlib.sha256(label + key.to_bytes(8, "big")).hexdigest()[:16], 16)


def marked_token(key: int, context: Sequence[int], levels: oracle.Reals) -> int:
    return int(np.argmax(levels - np.log(-np.log(uniforms(key, context, range(len(levels)))))))


def unmarked_token(seed: int, step: int, levels: oracle.Reals) -> int:
    noise = oracle.noise(np.arange(len(levels)), oracle.keys(seed, step))
    return int(np.argmax(levels - np.log(noise)))


def coin(seed: int, step: int, purpose: int) -> float:
    """The uniform that settles a choice such as the watermark's key."""
    high, low = divmod(seed, 2**32)
    return int(oracle.philox((step, 0, purpose, 0), (low, high))[0][0] >> 8) / 2**24
