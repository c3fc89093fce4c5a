"""The `Screen` of the CUDA backend: its memory, and the launches of one call."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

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
from .kernels.arguments import CODE_TILE, Round
from .kernels.survey import TILE
from .variants import BLOCKS, variants

_POOLED_ROWS = 8  # from here on, sharing the tokens out evenly is worth a launch
_FINE_ROWS = 32  # and a slower search for a tighter threshold pays
_LARGE_POOL = 2**16  # rows times width, from which twice the programs gain more than they cost


class _Step(NamedTuple):
    launch: Launch
    programs: int
    given: tuple
    sizes: packing.Arguments  # the end of `Rows`, if the kernel takes the batch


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
    """Fitted on an H200 to where top-p at a temperature of 1, the worst usual case, breaks even."""
    saved = vocab_size * weight.shape[1] * (weight.itemsize - 1)
    rows = (saved - 70_000_000) // (55 * vocab_size)
    return 1 << rows.bit_length() - 1 if rows > 0 else 0


class CudaScreen:
    def __init__(self, projection: Projection, config: SamplerConfig, rows: int) -> None:
        weight = projection.weight
        self.max_rows, self._projection, self._config = rows, projection, config
        self._device, self._on_gpu = weight.device, weight.is_cuda
        self._blocks = BLOCKS[: 1 + sum(block < rows for block in BLOCKS)]
        self._copy = copy = QuantisedHead(weight, config.vocab_size, CODE_TILE.value)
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
        programs = max(rows, resident_programs(self._device), GROUP)
        self._findings = arguments.Findings(
            lows=zeros(torch.float32, rows, spec.entries).fill_(-torch.inf),
            highs=zeros(torch.float32, rows, spec.entries),
            dense=zeros(torch.int32, 4),
            sweep=zeros(torch.int32, 1),
            backoff=zeros(torch.int32, 4),
            opened=zeros(torch.int16, programs, spec.entries),
            queues=zeros(torch.int32, programs, spec.most_queued),
            pool=zeros(torch.int32, 1 + spec.budget),
            arrivals=zeros(torch.int32, rows),
            counts=zeros(torch.int32, rows),
            listed=zeros(torch.int64, rows, arguments.MOST_LISTED.value),
            shares=zeros(torch.float32, rows, 2, GROUP),
            pending=zeros(torch.int32, 1 + rows),
        )
        self._plans: dict[int, tuple[object, Any]] = {}  # by rows: some addresses, and the steps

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
        side = CODE_TILE.value
        for band in self._copy.codes.split(32 * side):
            squares = band.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
            band.copy_(squares.clone(memory_format=torch.contiguous_format).view_as(band))
        self._findings.backoff.zero_()
        self._findings.dense.zero_()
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
        count, key = logits.shape[0], (places, logits.stride(0))
        known, steps = self._plans.get(count, (None, ()))
        if key != known:
            steps = self._plan(logits)
            self._plans[count] = key, steps
        settings, state, optional = derived(packing.featured, batch)
        scratch, buffers = self._workspace.scratch, self._workspace.buffers
        if self._prepare:
            rows, contexts = settings + steps[0].sizes, packing.contexts(None)
            launcher(self._prepare, self._device)(count, rows, state, optional, buffers, contexts)
        quantise, programs, given, sizes = steps[0]
        quantise(programs, (address(hidden), *hidden.stride()), *given, settings + sizes)
        for launch, programs, given, sizes in steps[1:]:
            if sizes:
                launch(programs, *given, settings + sizes, scratch, state, optional, buffers)
            else:
                launch(programs, *given)

    def _plan(self, logits: Tensor) -> list[_Step]:
        count, vocab, copy = len(logits), self._config.vocab_size, self._copy
        kernels = variants(self._projection, self._config, next(b for b in BLOCKS if b >= count))
        weights = address(self._projection.weight), address_or_null(self._projection.bias)
        stored = (getattr(copy, name) for name in arguments.Copy._fields[:-1])
        copied = tuple(map(address, (*stored, self._stale_on_host)))
        states, findings = tuple(map(address, self._states)), tuple(map(address, self._findings))
        bounds = address(logits), address(self._lower), logits.stride(0), count
        shared, steps = (states, bounds, findings), []

        def add(kernel: str, programs: int, *given: Any, parts: int = 0) -> None:
            sizes = (vocab, *Grid(parts, 0)) if parts else ()
            steps.append(_Step(launcher(kernels[kernel], self._device), programs, given, sizes))

        resident, most = resident_programs(self._device), self._spec.most_parts
        parts = min(most, 1 << max(resident // count, 1).bit_length() - 1)
        tiles = len(copy.codes) // kernels["intervals"].spec.block_tokens
        add("quantise", count + 1, copied, states, findings, parts=parts)
        add("intervals", tiles, weights, copied, *shared)
        if "survey" in kernels:
            programs = count * -(-self._spec.vocab_groups // TILE.value)
            add("survey", programs, bounds, findings, parts=1)
        # A small batch has the bandwidth to rescore deeper, which spares it second rounds.
        pooled, rank = count >= _POOLED_ROWS, min(16 + 2 * parts, 96)
        first = Round(0, rank, 0, count, int(pooled), int(count >= _FINE_ROWS))
        add("rescoring", count * parts, weights, *shared, tuple(first), parts=parts)
        if pooled:
            large = count * copy.codes.shape[1] >= _LARGE_POOL
            add("pool", (8 if large else 4) * resident, weights, *shared)
        side_by_side = min(count, max(resident // most, 1))
        second = Round(1, rank=128, drop=4, side_by_side=side_by_side, pooled=0, fine=0)
        add("rescoring", side_by_side * most, weights, *shared, tuple(second), parts=most)
        add("dense", min(tiles, resident), weights, *shared)
        return steps
