"""Shows SGLang's settings to a sampler as a `Batch`."""

from functools import lru_cache
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ... import Batch
from ...interface.limits import FLOAT32_MAX

_STEPS_AHEAD = 8  # unseeded steps whose seeds one launch draws


class Batches:
    """On a GPU, a launch or a new `Batch` takes the host longer than the draw takes the device.

    So each size of batch has lasting tensors. SGLang hands over the same settings until its
    requests change, and only then are they copied.
    """

    def __init__(self) -> None:
        self._sources: tuple[Tensor | None, ...] = (None,)
        self._listed: int | None = None
        self._tables = lru_cache(maxsize=512)(_Table)

    def of(self, info: Any, positions: Tensor, listed: int | None) -> Batch:
        """`listed` is every row's `Batch.logprobs`, or None for a sampler without logprobs."""
        seeds = info.sampling_seeds
        sources = info.temperatures, info.top_ks, info.top_ps, info.min_ps, seeds
        if listed != self._listed or not all(map(is_, sources, self._sources)):
            top_k = info.top_ks
            self._table = self._tables(top_k.shape[0], top_k.device, listed is not None)
            self._table.fill(info, listed)
            self._sources, self._listed = sources, listed
        if seeds is None:
            return self._table.unseeded()
        batch = self._table.seeded
        torch.add(positions, 1, out=batch.steps)  # a position is that of the input token
        return batch


class _Table:
    """Batches of one size, which share all but their seeds."""

    @torch.inference_mode(False)  # so that a step may write to its tensors in any mode
    def __init__(self, rows: int, device: torch.device, logprobs: bool) -> None:
        slots = torch.arange(rows, device=device)
        self._shared: dict[str, Any] = {"slots": slots, "steps": torch.zeros_like(slots)}
        for name in ("temperature", "top_p", "min_p"):
            self._shared[name] = torch.empty_like(slots, dtype=torch.float32)
        for name in ("top_k", "logprobs") if logprobs else ("top_k",):
            self._shared[name] = torch.empty_like(slots, dtype=torch.int32)
        self.seeded = Batch(**self._shared, seed=torch.empty_like(slots))
        self._seeds, self._turn = slots.new_empty(_STEPS_AHEAD, rows), -1
        self._unseeded: list[Batch] = []

    def fill(self, info: Any, listed: int | None) -> None:
        settings = self._shared
        if info.facts.all_greedy:  # its logprobs are at temperature 1
            settings["temperature"].fill_(1)
        else:  # a huge one has become inf
            torch.clamp(info.temperatures.view(-1), max=FLOAT32_MAX, out=settings["temperature"])
        settings["top_k"].copy_(info.top_ks)
        settings["top_p"].copy_(info.top_ps)
        settings["min_p"].copy_(info.min_ps)
        if listed is not None:
            settings["logprobs"].fill_(listed)
        if info.sampling_seeds is not None:
            self.seeded.seed.copy_(info.sampling_seeds)

    def unseeded(self) -> Batch:
        """Its seeds have never been used."""
        turn = self._turn = (self._turn + 1) % _STEPS_AHEAD
        if turn == 0:
            self._seeds.random_()  # SGLang gives torch's generator one seed on all ranks
        if turn == len(self._unseeded):
            self._unseeded.append(Batch(**self._shared, seed=self._seeds[turn]))
        return self._unseeded[turn]
