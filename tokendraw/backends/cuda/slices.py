"""`SliceOperations` on the kernels. One program takes a row, except in the scan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.limits import GROUP
from ...interface.orders import DEFAULT_ORDER, Stage, pack_stages, temperature_first
from ...interface.result import SampleResult
from ...interface.slices import Search, Support, Total
from .kernels.base.arguments import Rows
from .kernels.base.spec import Spec
from .kernels.slices.arguments import Task
from .runtime import packing
from .runtime.grid import spread
from .runtime.launch import Launch, address, address_or_null, launcher, load
from .runtime.turns import Turns
from .runtime.variants import Variant, commit_variant
from .runtime.workspace import Workspace

_SEED = Rows._fields.index("seed")


class CudaSlice:
    def __init__(
        self, device: torch.device, config: SamplerConfig, start: int, stop: int, ptx: bool = True
    ) -> None:
        self._ptx = ptx
        self._device, self._config, self._start, self._stop = device, config, start, stop
        self._spec = replace(
            Spec.of(config),
            sliced=True,
            order=DEFAULT_ORDER,
            mode="",
            entropy=False,
            tile=Spec.tile,
        )
        self._workspace = Workspace(config, replace(self._spec, filters=False), device)
        self._seeds = torch.empty(config.max_requests, dtype=torch.int64, device=device)
        with_temperature, raw = temperature_first(config.order), config.logprobs_mode == "raw"
        self._part = (
            start,
            stop,
            int(with_temperature),
            int(raw),
            config.max_logprobs,
            address(self._seeds),
        )
        self._launchers: dict[tuple[torch.dtype, bool], dict[str, Launch]] = {}
        self._turns = Turns(device)
        self._contexts = packing.contexts(config.watermark)

    def __reduce__(self) -> tuple[Any, ...]:  # a copy must not keep these addresses
        return CudaSlice, (self._device, self._config, self._start, self._stop, self._ptx)

    def variants(self, dtype: torch.dtype, aligned: bool) -> dict[str, Variant]:
        """What such logits need. Each kernel leaves out the features that it can do without."""
        ragged = aligned and self._stop % 8 != 0
        full = replace(self._spec, aligned=aligned, ragged=ragged)
        unmarked = replace(full, watermark=False, float64=False)
        plain = replace(unmarked, filters=False)
        specs = {"scan": plain, "likeliest": plain, "cut_ties": plain, "tally": unmarked}
        specs["race"] = full
        if full.filters:
            specs["weigh"] = unmarked
        if full.xtc_spared:
            specs["keys_of"] = plain
        if "logprobs" in self._config.features:
            entropy = "entropy" in self._config.features
            specs["describe"] = specs["report"] = replace(unmarked, entropy=entropy)
        found = {name: Variant(f"slice_{name}", spec, dtype) for name, spec in specs.items()}
        found |= {name: Variant(f"slice_{name}") for name in ("join", "narrow")}
        if plain.prepared:
            edits = replace(plain, capacity=0, aligned=False, ragged=False)
            found["prepare"] = Variant("prepare", edits)
        if full.watermark:
            found["mark"] = Variant("prepare", Spec(state=True, history=True, watermark=True))
        return found

    def warmup(self) -> tuple[str, ...]:
        layouts = {False, self._start % 8 == 0}
        every = [self.variants(d, aligned) for d in self._config.dtypes for aligned in layouts]
        wanted = dict.fromkeys(variant for found in every for variant in found.values())
        wanted[commit_variant(self._spec.history, self._spec.penalties)] = None
        wanted[Variant("admit")] = None
        load(wanted, self._device, self._ptx)
        return tuple(map(str, wanted))

    def scan(self, logits: Tensor, batch: Batch) -> None:
        start, stop, count = self._start, self._stop, logits.shape[0]
        key = logits.dtype, start % 8 == 0 and packing.is_aligned(logits, stop - start)
        if key not in self._launchers:
            variants = self.variants(*key)
            load(variants.values(), self._device, self._ptx)
            self._launchers[key] = {
                n: launcher(v, self._device, self._ptx) for n, v in variants.items()
            }
        self._launch, self._count = self._launchers[key], count

        grid = spread(self._device, count, stop - start // GROUP * GROUP, self._spec.tile)
        self._logits = address(logits), *logits.stride()
        self._rows = packing.rows(batch, self._config.vocab_size, grid)
        self._edits = (
            packing.state(batch.state),
            packing.optional_inputs(batch),
            self._workspace.buffers,
        )
        self._turns.follow()
        self._prepare("prepare")
        self._run("scan", Task(), parts=grid.parts)

    def likeliest(self, count: int) -> Tensor:
        out = self._empty(1 + count)
        self._run("likeliest", Task(out=address(out), width=count))
        return out

    def join(self, lists: Tensor, status: Tensor) -> Support:
        ranks, rows, columns = lists.shape
        window, listed = self._empty(2), self._empty(columns - 1)
        toss = lists.new_empty(rows, 1, dtype=torch.float32)
        places = map(address, (window, lists, listed, status, toss))
        self._rows = (*self._rows[:_SEED], address(self._seeds), *self._rows[_SEED + 1 :])
        task = Task(*places)._replace(width=columns - 1, ranks=ranks)
        self._launch["join"](self._count, self._rows, self._part, tuple(task))
        self._prepare("mark")  # its choice of key takes the seed
        return Support(window, listed, status, toss)

    def narrow(self, support: Support, stages: Sequence[Stage]) -> None:
        window, listed, status, _ = map(address, support)
        width = support.listed.shape[1]
        task = Task(window, listed, status=status, width=width, stages=pack_stages(stages))
        self._launch["narrow"](self._count, self._rows, self._part, tuple(task))

    def tally(self, search: Search, done: int) -> None:
        self._run("tally", _task(search, done=done))

    def cut_ties(self, search: Search, earlier: Tensor) -> None:
        self._run("cut_ties", _task(search, given=address(earlier), ranks=len(earlier)))

    def weigh(self, window: Tensor, temperature: Tensor, thorough: bool) -> Tensor:
        out, reals = self._empty(len(Total)), address(temperature)
        self._run(
            "weigh", Task(address(window), out=address(out), reals=reals, thorough=int(thorough))
        )
        return out

    def keys_of(self, ids: Tensor) -> Tensor:
        out = self._empty(ids.shape[1])
        self._run("keys_of", Task(given=address(ids), out=address(out)))
        return out

    def race(self, window: Tensor) -> Tensor:
        out = self._empty()
        self._run("race", Task(address(window), out=address(out)))
        return out

    def describe(self, result: SampleResult, window: Tensor | None) -> Tensor:
        width = max(self._config.max_logprobs, 1) + self._config.max_logprob_token_ids + 2
        out = self._empty(width)
        places = address_or_null(window), *map(address, (result.tokens, out, result.status))
        task = Task(*places)._replace(windowed=int(window is not None), width=width)
        self._run("describe", task, packing.reports(result.logprobs))
        return out

    def report(self, descriptions: Tensor, result: SampleResult) -> None:
        (ranks, _, width), status = descriptions.shape, address(result.status)
        task = Task(given=address(descriptions), status=status, width=width, ranks=ranks)
        self._run("report", task, packing.reports(result.logprobs))

    def _prepare(self, name: str) -> None:
        if name in self._launch:
            self._launch[name](self._count, self._rows, *self._edits, self._contexts)

    def _run(self, name: str, task: Task, *reports: packing.Arguments, parts: int = 1) -> None:
        common = self._logits, self._rows, self._workspace.scratch, *self._edits, self._part
        self._launch[name](self._count * parts, *common, tuple(task), *reports)

    def _empty(self, *columns: int) -> Tensor:
        return torch.empty(self._count, *columns, dtype=torch.int64, device=self._device)


def _task(search: Search, **fields: Any) -> Task:
    return Task(
        window=address(search.window),
        out=address(search.edges),
        reals=address_or_null(search.typical),
        bins=address(search.bins),
        progress=address(search.progress),
        stages=int(search.stage),
        rounds=search.rounds,
        **fields,
    )
