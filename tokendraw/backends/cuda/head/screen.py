"""The `Screen` of the CUDA backend: its memory, and the launches of one call."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....interface.batch import Batch
from ....interface.config import SamplerConfig
from ....interface.head import Projection
from ....interface.limits import GROUP
from ....interface.plain_head import project
from ....interface.quantised import QuantisedHead
from ....interface.sampler import WarmupReport
from ....interface.seals import derived
from ..kernels.base.spec import Spec
from ..runtime import packing
from ..runtime.grid import Grid, resident_programs
from ..runtime.launch import Launch, address, address_or_null, launcher, load
from ..runtime.variants import Key
from ..runtime.variants import variants as sampler_variants
from ..runtime.workspace import Workspace
from .kernels import arguments
from .kernels.survey import TILE
from .variants import BLOCKS, PADDING, variants

_Call = tuple[Launch, int, tuple]  # a kernel, its programs and its arguments
_ROUNDS = arguments.Round(0, 128, 0), arguments.Round(1, 128, 4)


def create_screen(
    projection: Projection, config: SamplerConfig, rows: int | None
) -> "CudaScreen | None":
    spec, weight = Spec.of(config), projection.weight
    if rows is None:
        rows = _gaining_rows(weight, config.vocab_size)
    if spec.top_p_first or spec.temperature_between or rows < 1 or weight.data_ptr() % 16:
        return None
    return CudaScreen(projection, config, min(rows, config.max_rows, BLOCKS[-1]))


def _gaining_rows(weight: Tensor, vocab_size: int) -> int:
    saved = vocab_size * weight.shape[1] * (weight.itemsize - 1)
    return (saved - 70_000_000) // (35 * vocab_size)


class CudaScreen:
    def __init__(self, projection: Projection, config: SamplerConfig, rows: int) -> None:
        weight = projection.weight
        self.max_rows, self._projection, self._config = rows, projection, config
        self._device, self._on_gpu = weight.device, weight.is_cuda
        self._blocks = BLOCKS[: 1 + sum(block < rows for block in BLOCKS)]
        self._copy = copy = QuantisedHead(weight, config.vocab_size, PADDING)
        # The bans are needed before the sampler's own prepare kernel has run.
        self._prepare = sampler_variants(config).get(Key("prepare"))
        self._workspace = Workspace(replace(config, max_rows=rows), Spec.of(config), self._device)
        self._stale_on_host = torch.zeros(
            1, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu
        )
        self._found_stale = self._stale_on_host.numpy()
        spec = self._spec = arguments.HeadSpec(vocab=config.vocab_size)
        depth, columns = copy.codes.shape[1], len(weight) + -len(weight) % GROUP

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self._device)

        self._lower = zeros(projection.dtype, rows * Spec.of(config).edited, columns)
        self._states = arguments.States(
            zeros(weight.dtype, rows, depth),
            zeros(torch.int8, rows, 2, depth),
            *zeros(torch.float32, 3, rows),
        )
        programs = max(rows, 4 * resident_programs(self._device))
        self._findings = arguments.Findings(
            lows=zeros(torch.float32, rows, spec.entries).fill_(-torch.inf),
            highs=zeros(torch.float32, rows, spec.entries),
            dense=zeros(torch.int32, 1),
            opened=zeros(torch.int16, programs, spec.entries),
            queues=zeros(torch.int32, programs, spec.most_queued),
            arrivals=zeros(torch.int32, rows),
            counts=zeros(torch.int32, rows),
            listed=zeros(torch.int32, rows, arguments.MOST_LISTED.value),
            tails=zeros(torch.float32, rows, 2, GROUP),
            pending=zeros(torch.int32, 1 + rows),
        )
        self._latest: tuple[object, Any] = None, None  # a call's key, and its launches

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        by_block = (variants(self._projection, self._config, block) for block in self._blocks)
        wanted = dict.fromkeys(variant for kernels in by_block for variant in kernels.values())
        load(wanted, self._device)
        return WarmupReport(variants=tuple(map(str, wanted)), seconds=time.perf_counter() - start)

    def is_stale(self) -> bool:
        return bool(self._found_stale[0])

    def refresh(self) -> None:
        self._copy.refresh()
        if self._on_gpu:  # an earlier call may have yet to raise the flag
            torch.cuda.current_stream(self._device).synchronize()
        self._found_stale[0] = 0

    def fill(self, hidden: Tensor, batch: Batch, logits: Tensor) -> None:
        weight, bias = self._projection.weight, self._projection.bias
        places = weight.data_ptr(), 0 if bias is None else bias.data_ptr(), logits.data_ptr()
        if places[0] % 16:  # a parameter has moved to where the kernels cannot read it
            with torch.no_grad():
                project(self._projection, hidden, logits)
            return
        key = places, batch._seal.token  # type: ignore[attr-defined]
        known, launches = self._latest
        if key != known:
            launches = self._launches(batch, logits)
            self._latest = key, launches
        before, (quantise, rows, own), after = launches
        for launch, programs, given in before:
            launch(programs, *given)
        quantise(rows, (address(hidden), *hidden.stride()), *own)
        for launch, programs, given in after:
            launch(programs, *given)

    def _launches(self, batch: Batch, logits: Tensor) -> Any:
        count, vocab, copy = len(logits), self._config.vocab_size, self._copy
        kernels = variants(self._projection, self._config, next(b for b in BLOCKS if b >= count))
        run: dict[str, Launch] = {name: launcher(v, self._device) for name, v in kernels.items()}
        weights = address(self._projection.weight), address_or_null(self._projection.bias)
        stored = (getattr(copy, name) for name in arguments.Copy._fields[:-1])
        copied = tuple(map(address, (*stored, self._stale_on_host)))
        states, findings = tuple(map(address, self._states)), tuple(map(address, self._findings))
        bounds = address(logits), address(self._lower), logits.stride(0), count
        settings, state, optional = derived(packing.featured, batch)
        scratch, buffers = self._workspace.scratch, self._workspace.buffers

        def by_row(parts: int = 1) -> packing.Arguments:
            return (*settings, vocab, *Grid(parts, 0)), scratch, state, optional, buffers

        before: list[_Call] = []
        if self._prepare:
            own = by_row()[0], state, optional, buffers, packing.contexts(None)
            before.append((launcher(self._prepare, self._device), count, own))
        shared, resident = (states, bounds, findings), resident_programs(self._device)
        tiles = len(copy.codes) // kernels["intervals"].spec.block_tokens
        after: list[_Call] = [(run["intervals"], tiles, (weights, copied, *shared))]
        if "survey" in run:
            programs = count * -(-self._spec.vocab_groups // TILE.value)
            after.append((run["survey"], programs, (bounds, findings, *by_row())))
        most = self._spec.most_parts
        parts = min(most, 1 << max(resident // count, 1).bit_length() - 1)
        grids = (count, parts), (min(count, max(resident // most, 1)), most)
        for this, (side_by_side, parts) in zip(_ROUNDS, grids, strict=True):
            given = weights, *shared, tuple(this), *by_row(parts)
            after.append((run["rescoring"], side_by_side * parts, given))
        after.append((run["dense"], min(tiles, resident), (weights, *shared)))
        return before, (run["quantise"], count, (copied, states, findings)), after
