"""Logits and settings for tests, the same under every version of torch and NumPy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Each vocabulary may cost a backend a compilation, so most tests share these two.
SMALL = 63
MEDIUM = 4_099


def row(values: Sequence[float] | Mapping[int, float], vocab_size: int = SMALL) -> Tensor:
    """float32 [vocab_size]: the first logits, or the logits of some ids, and -inf elsewhere."""
    by_id = values if isinstance(values, Mapping) else dict(enumerate(values))
    logits = torch.full((vocab_size,), -math.inf)
    logits[list(by_id)] = torch.tensor(list(by_id.values()), dtype=torch.float32)
    return logits


def model_like(rows: int, vocab_size: int, salt: int = 0) -> Tensor:
    """Zipf-distributed tokens, as a language model has, some rows sharper than others."""
    sharpness = 1.05 + _uniform(rows, 1, ~salt)
    return _on_grid(-sharpness * np.log(_uniform(rows, vocab_size, salt)) - 8)


def flat(rows: int, vocab_size: int, salt: int = 0) -> Tensor:
    """Nearly equal tokens, so that top-p keeps most of the vocabulary."""
    return _on_grid(_uniform(rows, vocab_size, salt))


def tied(rows: int, vocab_size: int, salt: int = 0) -> Tensor:
    """Whole numbers, so that every cut falls inside a run of equal logits."""
    return model_like(rows, vocab_size, salt).round()


def sparse(rows: int, vocab_size: int, salt: int = 0) -> Tensor:
    """Model-like logits under a grammar that leaves one token in fifty, and the last."""
    banned = torch.from_numpy(_uniform(rows, vocab_size, salt + 1) > 0.02)
    banned[:, -1] = False
    return model_like(rows, vocab_size, salt).masked_fill(banned, -math.inf)


RECIPES = {recipe.__name__: recipe for recipe in (model_like, flat, tied, sparse)}

_MIXES = [  # temperature, top_k, top_p, min_p
    (0.8, 0, 0.9, 0.0),
    (0.7, 50, 0.95, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.0, 0, 1.0, 0.0),
    (1.3, 0, 1.0, 0.02),
    (1.0, 5, 1.0, 0.0),
    (1.5, 40, 0.8, 0.05),
    (1.0, 0, 0.5, 0.0),
    (2.0, 1500, 1.0, 0.0),
    (1.2, 0, 0.7, 0.001),
    (1.6, 700, 0.9, 0.0),
]


def mixed_settings(rows: int, salt: int = 0) -> dict[str, list[Any]]:
    """Settings by row that go through every filter, alone and combined."""
    turns = range(salt, salt + rows)
    mixes = zip(*(_MIXES[turn % len(_MIXES)] for turn in turns), strict=True)
    return {
        **dict(zip(("temperature", "top_k", "top_p", "min_p"), map(list, mixes), strict=True)),
        "seed": [(turn + 1) * 0x9E3779B97F4A7C15 % 2**64 for turn in turns],
        "step": [turn * 37 % 5000 for turn in turns],
        "sample_index": [turn % 3 for turn in turns],
    }


def _uniform(rows: int, columns: int, salt: int) -> NDArray[np.float64]:
    """SplitMix64 of each position, as a number strictly between 0 and 1."""
    x = np.arange(rows * columns, dtype=np.uint64) + np.uint64((salt << 40) % 2**64 + 1)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x >> np.uint64(32)) + 0.5).reshape(rows, columns) / 2**32


def _on_grid(values: NDArray[np.float64]) -> Tensor:
    """Round away the last bits of `log`, which differ among maths libraries."""
    return torch.from_numpy(np.round(values * 4096) / 4096).float()
