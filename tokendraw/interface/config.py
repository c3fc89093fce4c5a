"""What a sampler is built for."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from .backend import check_names
from .limits import DTYPE_NAMES, MAX_REQUESTS, MAX_ROWS, MAX_VOCAB_SIZE
from .params import check_integer

LOGITS_DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in DTYPE_NAMES)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, kw_only=True)
class SamplerConfig:
    """The sizes and features that decide a sampler's memory and warm-up.

    Attributes:
        vocab_size: Columns at or past it are padding.
        max_requests: The most slots that a batch's settings may have.
        max_rows: The most rows in one call. 0, the default, stands for `max_requests`.
        dtypes: The dtypes that the logits may have. float32 is always added.
        features: The optional features in use. A backend that lacks one is refused.
    """

    vocab_size: int
    max_requests: int = 256
    max_rows: int = 0
    dtypes: Collection[torch.dtype] = LOGITS_DTYPES
    features: Collection[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.dtypes, Collection) or any(
            dtype not in LOGITS_DTYPES for dtype in self.dtypes
        ):
            raise ValueError(f"dtypes={self.dtypes!r} must be a list drawn from {LOGITS_DTYPES}")
        requests = check_integer("max_requests", self.max_requests, 1, MAX_REQUESTS)
        checked = {
            "vocab_size": check_integer("vocab_size", self.vocab_size, 1, MAX_VOCAB_SIZE),
            "max_requests": requests,
            "max_rows": check_integer("max_rows", self.max_rows, 0, MAX_ROWS) or requests,
            "dtypes": tuple(d for d in LOGITS_DTYPES if d in (*self.dtypes, torch.float32)),
            "features": tuple(sorted(check_names("features", self.features))),
        }
        for field, value in checked.items():
            object.__setattr__(self, field, value)
