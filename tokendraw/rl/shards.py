"""A head that is sharded on the vocabulary: each rank's part, and what the ranks exchange."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Shard(NamedTuple):
    """The ordinary tensors of one rank. The rest is as in `Options`."""

    hidden: Tensor
    head: Tensor
    bias: Tensor | None
    group: str | None
    first_id: int
    shard_size: int


def own_shard(hidden: Tensor, weight: Any, bias: Any, vocab_size: int) -> Shard:
    """Raises `ValueError`, on every rank alike, for a layout that cannot be scored."""
    if _is_dtensor(hidden):
        hidden = hidden.full_tensor()  # type: ignore[attr-defined]
    if not _is_dtensor(weight) or all(place.is_replicate() for place in weight.placements):
        weight, bias = (x.full_tensor() if _is_dtensor(x) else x for x in (weight, bias))
        return Shard(hidden, weight, bias, None, 0, vocab_size)
    mesh = weight.device_mesh
    if mesh.ndim != 1 or not weight.placements[0].is_shard(0):
        raise ValueError(
            f"weight has the placements {weight.placements}; it must be Shard(0) on a mesh of one "
            "dimension, or else pass its full_tensor()"
        )
    size = -(-weight.shape[0] // mesh.size())
    if size * (mesh.size() - 1) >= vocab_size:
        raise ValueError(f"with vocab_size={vocab_size}, the last rank's shard holds no token")
    if bias is not None:
        if not _is_dtensor(bias):
            raise ValueError("bias must be a DTensor, as weight is")
        bias = bias.redistribute(mesh, weight.placements).to_local()
    group = mesh.get_group().group_name
    return Shard(hidden, weight.to_local(), bias, group, size * mesh.get_local_rank(), size)


def check_same_tokens(wanted: Tensor, group: str) -> None:
    """FSDP shards a head in the same way, but gives each rank other tokens."""
    places = torch.arange(1, len(wanted) + 1, device=wanted.device)
    marks = gathered(torch.stack([places.sum(), (places * wanted[:, 0]).sum()]), group)
    if (marks != marks[0]).any():
        raise ValueError(
            "the ranks of a sharded weight must score the same tokens; "
            "under FSDP, call this in a forward pass, where the head is whole"
        )


def reduced(tensor: Tensor, how: str, group: str | None) -> Tensor:
    if group is None:
        return tensor
    collectives = _collectives()
    return collectives.wait_tensor(collectives.all_reduce(tensor.contiguous(), how, group))


def gathered(tensor: Tensor, group: str) -> Tensor:
    """[ranks, ...]."""
    collectives = _collectives()
    return collectives.wait_tensor(collectives.all_gather_tensor(tensor[None], 0, group))


def _collectives() -> Any:
    from torch.distributed import _functional_collectives  # they alone take a group by its name

    return _functional_collectives


def _is_dtensor(tensor: object) -> bool:
    if type(tensor) in (Tensor, torch.nn.Parameter) or not isinstance(tensor, Tensor):
        return False
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))
