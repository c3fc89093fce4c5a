"""The two collectives that are used, and the count of what they move."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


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

    def gather(self, *parts: Tensor) -> list[Tensor]:
        """Each part [rows, n] as [rows, ranks, n]. One collective carries all, of any dtypes."""
        blocks = [_dense(part).flatten().view(torch.uint8) for part in parts]
        message = torch.cat(blocks)
        received = message.new_empty(self.count, len(message))
        with self._collective((self.count - 1) * message.nbytes):
            dist.all_gather(list(received), message, self.group)
        pieces = received.split([len(block) for block in blocks], 1)
        return [
            _dense(piece).flatten().view(part.dtype).view(self.count, *part.shape).transpose(0, 1)
            for piece, part in zip(pieces, parts, strict=True)
        ]

    def add(self, integers: Tensor) -> Tensor:
        """Sum over the ranks, in place. Floats could round differently on each."""
        with self._collective(2 * (self.count - 1) * integers.nbytes // self.count):
            dist.all_reduce(integers, group=self.group)
        return integers

    @contextmanager
    def _collective(self, size: int) -> Iterator[None]:
        self.traffic = Traffic(self.traffic.collectives + 1, self.traffic.bytes + size)
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"rank {self.own} lost touch with its group; make a new group and sampler: {error}"
            ) from error


def _dense(tensor: Tensor) -> Tensor:
    """A copy with unit stride at an aligned address, as a view in another dtype needs."""
    return tensor.new_empty(tensor.shape).copy_(tensor)
