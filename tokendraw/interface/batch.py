"""The tensors that tell a sampler how to draw each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .tensors import check_tensor, leading_size

PADDING_SLOT = -1

OPTIONAL_SETTINGS = {
    "temperature": torch.float32,
    "top_k": torch.int32,
    "top_p": torch.float32,
    "min_p": torch.float32,
    "sample_index": torch.int32,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Settings by slot, and a slot and a step by row, all contiguous and on one device.

    Shapes and dtypes are checked here. Values are read on the device at each call, so they may
    change in place, and a bad one gives its row the status INVALID.

    Attributes:
        slots: int64 [rows]. -1 marks a padding row, which gets token 0 and status OK.
        steps: int64 [rows], the count of tokens before the one being drawn.
        seed: int64 [slots], or int32 [slots, 2] (low half, high half) for devices that
            narrow 64-bit integers.
        temperature: float32 [slots]; None is 1 for all.
        top_k: int32 [slots]; None is off for all.
        top_p: float32 [slots]; None is off for all.
        min_p: float32 [slots]; None is off for all.
        sample_index: int32 [slots]; None is 0 for all.
    """

    slots: Tensor
    steps: Tensor
    seed: Tensor
    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    sample_index: Tensor | None = None

    def __post_init__(self) -> None:
        rows, requests = leading_size("slots", self.slots), leading_size("seed", self.seed)
        if requests == 0:
            raise ValueError("seed is empty; the settings need at least one slot")
        device = self.slots.device
        check_tensor("slots", self.slots, torch.int64, (rows,), device)
        check_tensor("steps", self.steps, torch.int64, (rows,), device)
        if self.seed.ndim == 2:
            check_tensor("seed", self.seed, torch.int32, (requests, 2), device)
        else:
            check_tensor("seed", self.seed, torch.int64, (requests,), device)
        for name, dtype in OPTIONAL_SETTINGS.items():
            if (setting := getattr(self, name)) is not None:
                check_tensor(name, setting, dtype, (requests,), device)
