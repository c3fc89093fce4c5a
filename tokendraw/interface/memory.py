"""Whether a tensor's values lie where its address says, and how to get one whose values do."""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

# Elsewhere only torch ops read a tensor, and asking a lazy device for an address makes it run.
ADDRESSED = ("cpu", "cuda")
_COLLECTIVE = "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
_SHARDED = "torch.distributed.tensor", "DTensor"


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as an empty one is
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the spans of two plain tensors on one device meet."""
    starts = first.data_ptr(), second.data_ptr()
    return max(starts) < min(starts[0] + span(first), starts[1] + span(second))


def is_plain(name: str, tensor: Tensor) -> bool:
    """Whether its memory holds its values. Raises `ValueError` if nothing does."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise ValueError(f"{name} is a {kind} tensor; pass a dense one")
    if not has_values(tensor):
        raise ValueError(f"{name} is a meta or a fake tensor, which has no values")
    if type(tensor) is not Tensor:
        if _is_instance(tensor, *_COLLECTIVE):
            is_plain(name, tensor.elem)  # type: ignore[attr-defined]
            return False
        if _is_instance(tensor, *_SHARDED):
            return False
    if tensor.device.type not in ADDRESSED:
        return True
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor._is_zerotensor():
        return False
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:
        raise ValueError(
            f"{name} has no memory of its own, as under vmap, grad or functionalize; "
            "sample outside the transform"
        ) from None
    needed = tensor.storage_offset() * tensor.itemsize + span(tensor)
    if tensor.numel() and needed > storage.nbytes():
        raise ValueError(
            f"{name} has had its storage freed or shrunk: it needs {needed} bytes, "
            f"and has {storage.nbytes()}"
        )
    return not tensor.is_neg() and start % tensor.itemsize == 0


def check_plain(name: str, tensor: Tensor) -> None:
    """Raise `ValueError` unless `tensor` can be read and written where it lies."""
    if not is_plain(name, tensor):
        raise ValueError(
            f"{name} is a wrapped, negated or misaligned {type(tensor).__name__}; "
            "it must be an ordinary tensor"
        )


def readable(name: str, tensor: Tensor) -> Tensor:
    """`tensor` if it is plain, or else a plain one of the same values. Or `ValueError`."""
    if is_plain(name, tensor):
        return tensor
    if _is_instance(tensor, *_COLLECTIVE):
        return readable(name, tensor.trigger_wait())  # type: ignore[attr-defined]
    if _is_instance(tensor, *_SHARDED):
        raise ValueError(
            f"{name} is a DTensor; pass its full_tensor(), "
            "or give logits that are split by vocabulary to a VocabParallelSampler"
        )
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    check_plain(f"a copy of {name}", copy)
    try:
        with torch.no_grad():
            copy.copy_(tensor)
    except Exception as error:  # each subclass refuses with an error class of its own
        raise ValueError(
            f"{name} is a {type(tensor).__name__} that cannot be copied to an ordinary tensor"
        ) from error
    return copy


def values_of(name: str, tensor: Tensor) -> Tensor:
    """`readable`, for code of torch ops, which a compiler may trace. They too follow addresses."""
    return tensor if torch.compiler.is_compiling() else readable(name, tensor)


def has_values(tensor: Tensor) -> bool:
    """False for a tensor that stands for a shape alone."""
    return not ((type(tensor) is not Tensor and is_fake(tensor)) or tensor.is_meta)


def writing(*targets: Tensor) -> AbstractContextManager[object]:
    """Lets torch ops write to tensors that were made under `inference_mode`, as kernels can."""
    if torch.compiler.is_compiling() or not any(map(Tensor.is_inference, targets)):
        return nullcontext()
    return torch.inference_mode()


def _is_instance(tensor: Tensor, module: str, name: str) -> bool:
    """Imports nothing: if the module is not loaded, its class has no instance."""
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))
