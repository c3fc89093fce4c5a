"""Which ids a rank holds, and its logits out of whatever the caller passes."""

from dataclasses import dataclass
from itertools import accumulate

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..interface.call import check_logits
from .ranks import Ranks


@dataclass(frozen=True)
class Slice:
    """Ids `start` to `stop`. A rank with nothing but padding has none."""

    start: int
    stop: int
    bounds: tuple[int, ...]  # where each rank's ids begin, and then vocab_size

    @classmethod
    def among(cls, widths: list[int], own: int, vocab_size: int) -> "Slice":
        """Lay the ranks' columns end to end."""
        if sum(widths) < vocab_size:
            raise ValueError(f"the ranks' columns, {widths}, fall short of vocab_size={vocab_size}")
        bounds = tuple(min(end, vocab_size) for end in accumulate(widths, initial=0))
        start, stop = bounds[own : own + 2]
        return cls(start, stop, bounds) if start < stop else cls(0, 0, bounds)

    @property
    def width(self) -> int:
        return self.stop - self.start

    def of(self, logits: Tensor, ranks: Ranks) -> Tensor:
        """This rank's logits with any padding."""
        check_logits(logits)
        if isinstance(logits, DTensor):
            logits = self._local(logits, ranks)
        if logits.shape[1] < self.width:
            raise ValueError(
                f"logits have {logits.shape[1]} columns, but this rank holds {self.width} ids; "
                "create the sampler with the `columns` that it has"
            )
        return logits

    def _local(self, logits: DTensor, ranks: Ranks) -> Tensor:
        mesh, placements = logits.device_mesh, logits.placements
        split = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
        if len(split) != 1 or not any(map(placements[split[0]].is_shard, (1, -1))):
            raise ValueError(f"logits are placed as {placements}; shard them on the vocabulary")
        members = dist.get_process_group_ranks(mesh.get_group(split[0]))
        if members != dist.get_process_group_ranks(ranks.group or dist.group.WORLD):
            raise ValueError(f"logits are sharded over ranks {members}; pass their `group`")
        each = -(-logits.shape[1] // ranks.count)
        if any(bound != min(each * i, self.bounds[-1]) for i, bound in enumerate(self.bounds)):
            raise ValueError(f"logits have {each} columns a rank; pass columns={each}")
        return logits.to_local()
