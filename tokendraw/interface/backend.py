"""The record by which a plugin offers a sampler."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .checks import check_names
from .limits import DTYPE_NAMES

if TYPE_CHECKING:
    import torch

    from .admission import Admissions
    from .commit import Commit
    from .config import SamplerConfig
    from .head import Projection, Screen
    from .masks import SamplingMasks
    from .sampler import Sampler
    from .scoring import ScoreOperations
    from .slices import SliceOperations

INTERFACE_VERSION = 1
ANY_DEVICE = "*"


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A way to sample on some kinds of device.

    Attributes:
        name: Letters, digits, `_` and `-`; unique among all plugins.
        device_types: Values of `torch.device.type`, or `"*"` for any.
        priority: The highest available one is chosen. The tuned built-in backends have 50,
            `portable` 10 and `reference` 0.
        probe: Returns why the backend cannot run on a device and what to install, or None.
        create: Returns a new sampler. `tokendraw.sample` makes one for each call, so keep
            compiled code outside the sampler.
        dtypes: The names of the logits dtypes that it reads. float32 must be among them.
        features: The optional features that it implements.
        interface_version: The `tokendraw.INTERFACE_VERSION` that it was written against.
        emulation: A stand-in that runs the same code on CPU tensors, for tests. It is used
            only when it is asked for by its own name.
        commit: Does a `RequestTable.commit` faster than torch ops. Optional.
        find_masks: Does `masks_from_logits` faster than torch ops. Optional. It is given the
            logits, the int64 row of them for each mask (-1 for none), and the masks to fill in.
        slices: Does the work of vocabulary-parallel sampling faster than torch ops. Optional. It
            is given the device, the config, and a rank's first id and the one past its last.
        scoring: Returns operations that do the work of `score` and `score_hidden` faster than
            torch ops. Optional. It is called for each pass.
        screen: Lets a `Head` read less of its weight. Optional. It is given the projection, the
            config and `screened_rows`, and may return None to leave a head to the plain matmul.
    """

    name: str
    device_types: Collection[str]
    priority: int
    probe: Callable[[torch.device], str | None]
    create: Callable[[torch.device, SamplerConfig], Sampler]
    dtypes: Collection[str] = DTYPE_NAMES
    features: Collection[str] = ()
    interface_version: int = 1
    emulation: Backend | None = None
    commit: Callable[[Commit], None] | None = None
    find_masks: Callable[[torch.Tensor, torch.Tensor, SamplingMasks], None] | None = None
    slices: Callable[[torch.device, SamplerConfig, int, int], SliceOperations] | None = None
    screen: Callable[[Projection, SamplerConfig, int | None], Screen | None] | None = None
    scoring: Callable[[], ScoreOperations] | None = None
    _admit: Callable[[Admissions], None] | None = None  # for built-in backends only

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", self.name, re.A):
            raise ValueError(
                f"name={self.name!r} must be a letter followed by letters, digits, _ or -"
            )
        for field in ("device_types", "dtypes", "features"):
            object.__setattr__(self, field, check_names(field, getattr(self, field)))
        if not self.device_types:
            raise ValueError("device_types is empty; name one, such as ('cpu',), or ('*',) for any")
        if "float32" not in self.dtypes or not set(self.dtypes) <= set(DTYPE_NAMES):
            raise ValueError(f"dtypes={self.dtypes} must be among {DTYPE_NAMES}, with float32")
        for field in ("priority", "interface_version"):
            if not isinstance(getattr(self, field), int):
                raise ValueError(f"{field}={getattr(self, field)!r} must be an integer")
        for field in ("probe", "create"):
            if not callable(getattr(self, field)):
                raise ValueError(f"{field}={getattr(self, field)!r} must be callable")
        if not isinstance(self.emulation, Backend | None):
            raise ValueError(f"emulation={self.emulation!r} must be a Backend or None")

    def serves(self, device_type: str) -> bool:
        """Whether it is meant for this type of device, be it available or not."""
        return device_type in self.device_types or ANY_DEVICE in self.device_types
