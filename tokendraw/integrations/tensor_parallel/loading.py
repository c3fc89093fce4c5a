"""Builds a model without weights, and reads each rank's slices from a checkpoint."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.modules.module import register_module_parameter_registration_hook

from .checkpoint import open_checkpoint
from .plan import parameter_owners
from .splitting import ParallelReport, parallelize


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Put the parameters that this thread creates on the meta device, and leave buffers real.

    Checkpoints lack the buffers that a model computes as it is built, such as RoPE's frequencies.
    """
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:  # a meta one is being tied
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield


@torch.no_grad()
def load_slices(model: nn.Module, checkpoint: str | PathLike[str], device: Any = "cpu") -> None:
    """Fill a model from safetensors files, in a folder or on the hub, and put it on `device`.

    Of a split parameter, only this rank's slice is copied. Raises `ValueError`, before anything is
    loaded, if a parameter is missing or has another shape.
    """
    with ExitStack() as files:
        stored = open_checkpoint(checkpoint, model, files)
        sources = []
        for names in parameter_owners(model):
            source = next((stored[name] for name in names if name in stored), None)
            if source is None:
                raise ValueError(f"{checkpoint} has no weights for {names[0]}")
            if (found := source.get_shape()) != (due := list(model.get_parameter(names[0]).shape)):
                raise ValueError(f"{names[0]} has shape {found} in {checkpoint}, not {due}")
            sources.append((names, source))
        for names, source in sources:
            empty = model.get_parameter(names[0])
            loaded = nn.Parameter(_read(source, empty, device), empty.requires_grad)
            for name in names:
                _assign(model, name, loaded)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            value = _read(stored[name], buffer, device) if name in stored else buffer.to(device)
            _assign(model, name, value)


def load_parallel(
    checkpoint: str | PathLike[str],
    mesh: DeviceMesh,
    *,
    dtype: torch.dtype | None = None,
    plan: Mapping[str, str] | None = None,
    gather_logits: bool = True,
) -> tuple[Any, ParallelReport]:
    """A causal language model, split by `parallelize`, of which this rank loads only its part."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    with meta_parameters():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or config.dtype)
    with suppress(OSError):  # not every checkpoint has one
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint)
    report = parallelize(model, mesh, plan=plan, gather_logits=gather_logits)
    load_slices(model, checkpoint, mesh.device_type)
    return model.eval(), report


def _read(source: Any, like: Tensor, device: Any) -> Tensor:
    if not isinstance(like, DTensor):
        return source[...].to(device, like.dtype, copy=True)
    mesh, (placement,) = like.device_mesh, like.placements
    index = [slice(None)] * like.ndim
    if isinstance(placement, Shard):
        size = like.shape[placement.dim]
        start = min(mesh.get_local_rank() * -(-size // mesh.size()), size)
        index[placement.dim] = slice(start, start + like.to_local().shape[placement.dim])
    local = source[tuple(index)].to(device, like.dtype, copy=True).contiguous()
    return DTensor.from_local(local, mesh, [placement], shape=like.shape, stride=like.stride())


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, value)
