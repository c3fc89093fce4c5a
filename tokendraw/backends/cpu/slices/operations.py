"""`SliceOperations` on the kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numba
import torch
from torch import Tensor

from ....interface.batch import Batch
from ....interface.config import SamplerConfig, dtype_name
from ....interface.limits import GROUP
from ....interface.orders import DEFAULT_ORDER, Stage, pack_stages, temperature_first
from ....interface.result import SampleResult
from ....interface.slices import Search, Support, Total
from .. import variants, workers
from ..binding import bind_core, bind_features, bind_source, data
from ..cache import compile_cached
from ..kernels.records import Call, Draw
from ..sampler import LOGITS_PER_THREAD
from ..simd.structs import address
from ..workspace import Workspace
from .entry import run_task
from .reading import read_slice
from .records import Held, Operation, Task

_UNUSED = {"logprobs", "entropy", "orders"}  # their stages are not called


@cache
def _compiled() -> tuple[Any, Any]:
    return (
        compile_cached(numba.njit, run_task, "slices", nogil=True),
        compile_cached(numba.cfunc, read_slice, "read_slice"),
    )


class CpuSlice:
    """A row's maxima and edits last from one operation to the next, so scratch goes by row."""

    def __init__(self, device: torch.device, config: SamplerConfig, start: int, stop: int) -> None:
        self._arguments = device, config, start, stop
        self._heated = temperature_first(config.order)
        config = replace(config, features=set(config.features) - _UNUSED, order=DEFAULT_ORDER)
        self._config, self._start, self._stop = config, start, stop
        self._workspace = Workspace(config, config.max_rows)
        self._held = (Held * config.max_rows)()  # type: ignore[operator]
        # The scan pads to whole blocks of groups from where the slice begins.
        blocks = -(-config.vocab_size // GROUP**2) + 1
        self._maxima = torch.full(
            (config.max_rows, blocks * GROUP), -math.inf, dtype=torch.float32, device=device
        )
        self._device = device
        self._call: Call | None = None

    def __reduce__(self) -> tuple[Any, ...]:  # a copy must not keep these addresses
        return CpuSlice, self._arguments

    def warmup(self) -> tuple[str, ...]:
        self._linked_call()
        variants.kernel("commit")
        variants.kernel("admit_requests")
        for dtype in self._config.dtypes:
            variants.reader(dtype)
        scans = (f"scan[{dtype_name(dtype)}]" for dtype in self._config.dtypes)
        kernels = "slices", "read_slice", "commit", "admit_requests"
        return (*kernels, *scans, *variants.stages_for(self._config))

    def scan(self, logits: Tensor, batch: Batch) -> None:
        call = self._linked_call()
        call.rows = logits.shape[0]
        bind_source(call.source, logits)
        bind_core(call, batch)
        if self._config.features:
            bind_features(call, batch)
        # Logprobs are not among this config's features, so it may have none.
        call.logprobs.wanted = data(batch.logprobs)
        call.logprobs.named_ids = data(batch.logprob_token_ids)
        self._run(Operation.SCAN, column_bytes=logits.stride(1) * logits.element_size())

    def likeliest(self, count: int) -> Tensor:
        out = self._empty(1 + count)
        self._run(Operation.LIKELIEST, out=data(out), width=count)
        return out

    def join(self, lists: Tensor, status: Tensor) -> Support:
        ranks, rows, columns = lists.shape
        toss = lists.new_empty(rows, 1, dtype=torch.float32)
        support = Support(self._empty(2), self._empty(columns - 1), status, toss)
        places = dict(zip(("window", "out", "status", "reals"), map(data, support), strict=True))
        self._run(Operation.JOIN, given=data(lists), ranks=ranks, width=columns - 1, **places)
        return support

    def narrow(self, support: Support, stages: Sequence[Stage]) -> None:
        window, listed, status, _ = map(data, support)
        width, packed = support.listed.shape[1], pack_stages(stages)
        self._run(
            Operation.NARROW, window=window, given=listed, status=status, width=width, stages=packed
        )

    def tally(self, search: Search, done: int) -> None:
        self._run(Operation.TALLY, done=done, **_addresses(search))

    def cut_ties(self, search: Search, earlier: Tensor) -> None:
        self._run(Operation.CUT_TIES, given=data(earlier), ranks=len(earlier), **_addresses(search))

    def weigh(self, window: Tensor, temperature: Tensor, thorough: bool) -> Tensor:
        out = self._empty(len(Total))
        places = {"window": data(window), "reals": data(temperature), "out": data(out)}
        self._run(Operation.WEIGH, thorough=thorough, **places)
        return out

    def keys_of(self, ids: Tensor) -> Tensor:
        out = self._empty(ids.shape[1])
        self._run(Operation.KEYS_OF, ids=data(ids), out=data(out), width=ids.shape[1])
        return out

    def race(self, window: Tensor) -> Tensor:
        out = self._empty()
        self._run(Operation.RACE, window=data(window), out=data(out))
        return out

    def describe(self, result: SampleResult, window: Tensor | None) -> Tensor:
        call, config = self._linked_call(), self._config
        call.tokens, call.status = data(result.tokens), data(result.status)
        out = self._empty(max(config.max_logprobs, 1) + config.max_logprob_token_ids + 3)
        self._run(Operation.DESCRIBE, window=data(window), out=data(out), width=out.shape[1])
        return out

    def report(self, descriptions: Tensor, result: SampleResult) -> None:
        for name, tensor in vars(result.logprobs).items():
            setattr(self._linked_call().logprobs, name, data(tensor))
        (ranks, _, width), top = descriptions.shape, self._empty(max(self._config.max_logprobs, 1))
        self._run(
            Operation.REPORT, given=data(descriptions), out=data(top), ranks=ranks, width=width
        )

    def _run(self, operation: Operation, **arguments: int) -> None:
        call = self._linked_call()
        task = Task(operation=operation, heated=self._heated, **arguments)  # type: ignore[call-arg]
        logits = call.rows * (self._stop - self._start)
        if operation in (Operation.JOIN, Operation.NARROW):
            logits = 0
        threads = max(1, min(torch.get_num_threads(), call.rows, logits // LOGITS_PER_THREAD))
        self._workspace.next_row.value = 0
        workers.run(_compiled()[0], (address(call), address(task)), threads)

    def _empty(self, *columns: int) -> Tensor:
        rows = self._linked_call().rows
        return torch.empty(rows, *columns, dtype=torch.int64, device=self._device)

    def _linked_call(self) -> Call:
        if self._call is None:
            call, read = self._workspace.linked_call(), _compiled()[1].address
            for index, held in enumerate(self._held):
                held.start, held.stop = self._start, self._stop
                raw = Draw.from_address(call.draws + index * call.thread_bytes).raw  # type: ignore[attr-defined]
                raw.read, raw.logits, raw.maxima = read, address(held), data(self._maxima[index])
            self._call = call
        return self._call


def _addresses(search: Search) -> dict[str, int]:
    return {
        "stages": search.stage,
        "rounds": search.rounds,
        "window": data(search.window),
        "reals": data(search.typical),
        "bins": data(search.bins),
        "progress": data(search.progress),
        "out": data(search.edges),
    }
