"""A sampler's scratch memory, carved from one allocation."""

from typing import Any

import torch

from ...interface.config import SamplerConfig
from ...interface.limits import GROUP
from .kernels.arguments import FeatureScratch, Scratch
from .kernels.columns import FACT_COLUMNS
from .launch import address
from .spec import ALIGNED_GROUPS, THREADS, Spec

_ALIGNMENT = 256
_ZEROED = ("arrivals", "noted", "notes")  # the kernels count on finding these as they left them


def bytes_by_row(config: SamplerConfig, spec: Spec) -> dict[str, int]:
    groups = -(-config.vocab_size // GROUP)
    run = -(-groups // ALIGNED_GROUPS) * ALIGNED_GROUPS
    by_group = {
        "maxima": True,
        "masses": True,
        "moments": spec.filters,
        "raw_maxima": spec.raw and spec.edited,
        "report_masses": spec.logprobs,
        "report_moments": spec.entropy,
        **dict.fromkeys(("finite", "sums", "squares"), spec.filters),
        "bonuses": spec.watermark,
        **dict.fromkeys(("draft_maxima", "draft_masses"), spec.rejection),
    }
    return {
        "arrivals": 4,
        "noted": groups * spec.dry,
        "notes": 4 * groups * GROUP * spec.dry,
        "listed": 2 * run,
        "candidates": 8 * THREADS,
        "facts": 4 * FACT_COLUMNS * spec.prepared,
        "bans": 8 * groups * spec.bans,
        **{name: 4 * run * used for name, used in by_group.items()},
    }


class Workspace:
    """`scratch` and `more` are ready to pass as the kernels' `Scratch` and `FeatureScratch`."""

    def __init__(self, config: SamplerConfig, spec: Spec, device: torch.device) -> None:
        sizes = {
            name: -(-size * config.max_rows // _ALIGNMENT) * _ALIGNMENT
            for name, size in bytes_by_row(config, spec).items()
        }
        self.memory = torch.empty(sum(sizes.values()), dtype=torch.int8, device=device)
        self.memory[: sum(sizes[name] for name in _ZEROED)].zero_()
        parts = dict(zip(sizes, self.memory.split(list(sizes.values())), strict=True))
        self.scratch: tuple[Any, ...] = tuple(address(parts[name]) for name in Scratch._fields)
        self.more: tuple[Any, ...] = tuple(address(parts[name]) for name in FeatureScratch._fields)
