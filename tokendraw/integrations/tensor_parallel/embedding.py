"""An embedding whose ranks each hold a slice of the vocabulary.

torch's row-wise style sums the ranks' lookups after the module's `forward`, so whatever a subclass
does to the vectors would see partial ones. This class sums them underneath the subclass.
"""

from functools import cache
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor


class VocabParallelEmbedding(nn.Embedding):
    first_id: int

    def forward(self, input: Tensor) -> Tensor:
        weight = cast(DTensor, self.weight)
        rows, index = weight.to_local(), input - self.first_id
        elsewhere = (index < 0) | (index >= rows.shape[0])
        # An id that no rank holds stays out of range, so that all of them raise.
        elsewhere = elsewhere & (input >= 0) & (input < self.num_embeddings)
        vectors = torch.embedding(rows, index.masked_fill(elsewhere, 0))
        vectors = vectors.masked_fill(elsewhere[..., None], 0)
        return DTensor.from_local(vectors, weight.device_mesh, [Partial()]).full_tensor()


def split_embedding(module: nn.Embedding, mesh: DeviceMesh) -> None:
    """Shard the weight, and put the parallel lookup where `super().forward` will find it."""
    shard = distribute_tensor(module.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
    module.weight = nn.Parameter(shard, module.weight.requires_grad)
    module.__class__ = _parallel_class(cast(type, type(module)))
    vars(module)["first_id"] = mesh.get_local_rank() * -(-module.num_embeddings // mesh.size())


@cache
def _parallel_class(original: type) -> type:
    if original is nn.Embedding:
        return VocabParallelEmbedding
    return type(f"VocabParallel{original.__name__}", (original, VocabParallelEmbedding), {})
