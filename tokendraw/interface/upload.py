"""Copies from the host to a device that do not wait for it. The source must not change later."""

import numpy as np
import torch
from torch import Tensor

_PAGEABLE_BYTES = 2**16  # CUDA takes up to this much at once from memory that is not pinned


def upload(target: Tensor, values: np.ndarray) -> None:
    """Fill `target` with values of its dtype and shape."""
    target.copy_(_source(values, target.is_cuda), non_blocking=True)


def uploaded(values: np.ndarray, device: torch.device) -> Tensor:
    return _source(values, device.type == "cuda").to(device, non_blocking=True, copy=True)


def _source(values: np.ndarray, cuda: bool) -> Tensor:
    source = torch.from_numpy(values)
    if not cuda or values.nbytes <= _PAGEABLE_BYTES:
        return source
    # torch's allocator holds a pinned block back until the copies from it are done.
    pinned = torch.empty_like(source, device="cpu", pin_memory=True)
    pinned.numpy()[...] = values  # torch would wake its threads for this
    return pinned
