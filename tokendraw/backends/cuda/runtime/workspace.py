"""A sampler's scratch memory, carved from one allocation."""

from typing import Any

import torch

from ....interface.config import SamplerConfig
from ....interface.limits import GROUP
from ..kernels.base.arguments import FeatureBuffers, Scratch
from ..kernels.base.constants import PREPARED_COLUMNS, TRACE
from ..kernels.base.spec import ALIGNED_GROUPS, THREADS, Spec
from .launch import address

_ALIGNMENT = 256
_ZEROED = ("arrivals", "dry_flags", "dry_amounts")  # the kernels expect them as they left them


def bytes_by_row(config: SamplerConfig, spec: Spec) -> dict[str, int]:
    groups = -(-config.vocab_size // GROUP)
    run = -(-groups // ALIGNED_GROUPS) * ALIGNED_GROUPS
    by_group = {  # see `summaries.VIEWS`
        "maxima": True,
        "masses": True,
        "moments": spec.filters,
        "raw_maxima": spec.raw and spec.edited,
        "report_masses": spec.logprobs,
        "report_moments": spec.entropy,
        **dict.fromkeys(("finite", "sums", "squares"), spec.filters),
        "max_gumbels": spec.watermark,
        **dict.fromkeys(("draft_maxima", "draft_masses"), spec.rejection),
    }
    return {
        "arrivals": 4,
        "dry_flags": groups * spec.dry,
        "dry_amounts": 4 * groups * GROUP * spec.dry,
        "listed": 2 * run,
        "candidates": 8 * (THREADS + TRACE.value * spec.traced),
        "prepared": 4 * PREPARED_COLUMNS * spec.prepared,
        "bans": 8 * groups * spec.bans,
        **{name: 4 * run * used for name, used in by_group.items()},
    }


class Workspace:
    """`scratch` and `buffers` are ready to pass to the kernels."""

    def __init__(self, config: SamplerConfig, spec: Spec, device: torch.device) -> None:
        self._rows, self._bytes_by_row = config.max_rows, bytes_by_row(config, spec)
        sizes = {
            name: -(-size * self._rows // _ALIGNMENT) * _ALIGNMENT
            for name, size in self._bytes_by_row.items()
        }
        self.memory = torch.empty(sum(sizes.values()), dtype=torch.int8, device=device)
        self.memory[: sum(sizes[name] for name in _ZEROED)].zero_()
        parts = self._parts = dict(zip(sizes, self.memory.split(list(sizes.values())), strict=True))
        self.scratch: tuple[Any, ...] = tuple(address(parts[name]) for name in Scratch._fields)
        self.buffers: tuple[Any, ...] = tuple(
            address(parts[name]) for name in FeatureBuffers._fields
        )

    def by_row(self, name: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """A view of one part, [max_rows, entries]."""
        size = self._rows * self._bytes_by_row[name]
        return self._parts[name][:size].view(dtype).view(self._rows, -1)
