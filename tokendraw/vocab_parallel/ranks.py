"""The collectives that are used, and the count of what they move."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed it, and warns at the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class RankError(RuntimeError):
    """Another rank has died, or did not answer within the process group's timeout."""


@dataclass(frozen=True)
class Traffic:
    """Collectives, and the payload bytes that one rank receives in them over a ring."""

    collectives: int = 0
    bytes: int = 0


class Ranks:
    """What a collective returns is the same on every rank, bit for bit."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise ValueError("there is no process group; call torch.distributed.init_process_group")
        self.group, self.own, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.own < 0:
            raise ValueError("this process is not a member of group")
        self.traffic = Traffic()

    def __copy__(self) -> "Ranks":
        return Ranks(self.group)

    def __deepcopy__(self, memo: object) -> "Ranks":
        return Ranks(self.group)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.group not in (None, dist.group.WORLD):
            raise TypeError(
                "a process group cannot be stored; create the sampler anew on each rank"
            )
        return _restored, (self.own, self.count)

    @property
    def reach_the_host(self) -> bool:
        """Whether the group can exchange CPU tensors, and so without waiting for a device."""
        return "cpu:" in dist.get_backend_config(self.group)

    def tell(self, words: list[int], length: int, device: torch.device) -> list[list[int]]:
        """For each of `length` places, every rank's word there. It is not counted as traffic."""
        message = torch.tensor([words + [0] * (length - len(words))], device=device)
        received = message.new_empty(self.count, length)
        with self._losses():
            _all_gather(received, message, self.group)
        return received.T.tolist()

    def gather(self, message: Tensor) -> Tensor:
        """Every rank's [rows, n], as [ranks, rows, n]."""
        received = message.new_empty(self.count, *message.shape)
        with self._collective((self.count - 1) * message.nbytes):
            _all_gather(received.flatten(0, 1), message, self.group)
        return received

    def add(self, integers: Tensor) -> None:
        """Sum over the ranks, in place. Floats could round differently on each."""
        self._reduce(integers, dist.ReduceOp.SUM)

    def keep_highest(self, integers: Tensor) -> None:
        self._reduce(integers, dist.ReduceOp.MAX)

    def _reduce(self, integers: Tensor, operation: dist.ReduceOp.RedOpType) -> None:
        with self._collective(2 * (self.count - 1) * integers.nbytes // self.count):
            dist.all_reduce(integers, operation, self.group)

    def _collective(self, size: int) -> AbstractContextManager[None]:
        self.traffic = Traffic(self.traffic.collectives + 1, self.traffic.bytes + size)
        return self._losses()

    @contextmanager
    def _losses(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"rank {self.own} lost touch with its group; make a new group and sampler: {error}"
            ) from error


def _restored(own: int, count: int) -> Ranks:
    ranks = Ranks(None)
    if (ranks.own, ranks.count) != (own, count):
        raise ValueError(
            f"the sampler was stored by rank {own} of {count}, "
            f"and this is rank {ranks.own} of {ranks.count}"
        )
    return ranks
