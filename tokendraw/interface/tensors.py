"""Checks on devices and on the small tensors that batches and results are made of."""

import torch


def parse_device(device: str | torch.device) -> torch.device:
    """Read a device or its name without touching it."""
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device={device!r} is not one that torch knows; give one such as 'cpu' or 'cuda:0'"
        ) from None


def concrete_device(device: str | torch.device) -> torch.device:
    """The device as its tensors report it: 'cuda' becomes 'cuda:0'."""
    return torch.empty(0, device=parse_device(device)).device


def probe_torch(device: torch.device) -> str | None:
    """Why torch cannot put a tensor on `device`, or None if it can."""
    try:
        concrete_device(device)
    except Exception as error:  # each device's support fails with an error class of its own
        cause = str(error).partition("\n")[0].partition(". ")[0]
        return f"torch cannot use {device}: {cause}"
    return None


def check_tensor(
    name: str, tensor: object, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    """Raise `ValueError` unless `tensor` is contiguous and as described."""
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    try:
        if (
            tensor.dtype is dtype
            and tensor.shape == shape
            and tensor.device == device
            and tensor.is_contiguous()
        ):
            return
    except RuntimeError:  # nested tensors have no shape, and some sparse ones no contiguity
        raise ValueError(f"{name} is nested or sparse; pass a dense tensor") from None
    if tensor.dtype != dtype:
        raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device}")
    raise ValueError(f"{name} is not contiguous; call .contiguous() on it")


def leading_size(name: str, tensor: object) -> int:
    """The length of a tensor's first dimension, or `ValueError` if it has none."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.ndim == 0:
        raise ValueError(f"{name} must be a tensor with at least one dimension")
    return tensor.shape[0]


def bucket(count: int) -> int:
    """The least power of two that is at least `count`, which must be positive."""
    return 1 << (count - 1).bit_length()
