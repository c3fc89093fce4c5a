"""Asks which routes a row took, and forces others: for tests and benchmarks."""

from dataclasses import replace

import torch
from torch import Tensor

from ...interface.config import SamplerConfig
from .kernels.base.constants import CANDIDATES
from .kernels.base.routes import SHORTCUTS, Route
from .kernels.base.spec import Spec
from .sampler import CudaSampler


class RoutedSampler(CudaSampler):
    """No row takes a `closed` shortcut. Each choice compiles kernels of its own."""

    def __init__(
        self, device: torch.device, config: SamplerConfig, closed: int = 0, traced: bool = True
    ) -> None:
        if needed := closed & ~SHORTCUTS.value:
            raise ValueError(f"{Route(needed)!r} is no shortcut, so its rows have no other route")
        spec = replace(Spec.of(config), closed=int(closed), traced=traced)
        super().__init__(device, config, spec=spec)
        if traced:
            self._traces().zero_()

    def routes(self, rows: int) -> list[Route]:
        """What each of the first rows has taken since this was last asked."""
        taken = [Route(bits) for bits in self._traces()[:rows].tolist()]
        self._traces().zero_()
        return taken

    def _traces(self) -> Tensor:
        return self._workspace.by_row("candidates", torch.int64)[:, CANDIDATES.value]
