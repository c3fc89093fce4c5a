"""The kernels behind the `Sampler` and `Verifier` protocols."""

import os
import threading
import time
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...interface.batch import Batch
from ...interface.call import admit_call, outside_graph
from ...interface.config import SamplerConfig, dtype_name
from ...interface.gate import Layout
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, admit_verify
from . import variants, workers
from .binding import bind_core, bind_features, bind_result, bind_source
from .kernels.records import Call
from .simd.structs import address
from .workspace import Workspace

LOGITS_PER_THREAD = 2**20  # with fewer, waking a thread takes as long as the work it saves
_CORES = os.cpu_count() or 1


class CpuSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._max_threads = self._threads_for(config.max_rows, max(_CORES, torch.get_num_threads()))
        self._workspace = Workspace(config, self._max_threads)
        self._rows_for_two = max(2, 2 * LOGITS_PER_THREAD // config.vocab_size)
        self._turn = threading.Lock()  # one call at a time has the workspace
        # What the workspace's `Call` was last filled in for.
        self._layout: Layout | None = None
        self._batch_token: object = None
        self._out_token: object = None
        _samplers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuSampler, (self.device, self.config)  # a copy must not keep these addresses

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        names = variants.kernels_for(self.config)
        for name in names:
            variants.kernel(name)
        for dtype in self.config.dtypes:
            variants.reader(dtype)
            names.append(f"scan[{dtype_name(dtype)}]")
        with self._turn:
            self._workspace.linked_call()
        names += variants.stages_for(self.config)
        workers.start(min(self._max_threads, torch.get_num_threads()) - 1)
        return WarmupReport(variants=tuple(names), seconds=time.perf_counter() - start)

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        if is_dynamo_compiling():
            return outside_graph(self.sample, logits, batch, out=out)
        logits, layout, batch, out = admit_call(self, logits, batch, out)
        with self._turn:
            self._draw(self._workspace.linked_call(), logits, layout, batch, out, None)
        return out

    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        if is_dynamo_compiling():
            return outside_graph(self.verify, logits, batch, draft_logits=draft_logits, out=out)
        logits, layout, batch, draft_logits, out = admit_verify(
            self, logits, batch, draft_logits, out
        )
        with self._turn:
            call = self._workspace.linked_call()
            self._draw(call, logits, layout, batch, out, draft_logits)
            verdicts = call.verdicts
            verdicts.tokens, verdicts.counts = out.tokens.data_ptr(), out.counts.data_ptr()
            verdicts.status = out.status.data_ptr()
            variants.kernel("accept")(address(call))
        return out

    def _draw(
        self,
        call: Call,
        logits: Tensor,
        layout: Layout,
        batch: Batch,
        out: SampleResult | VerifyResult,
        draft_logits: Tensor | None,
    ) -> None:
        rows = call.rows = layout.shape[0]
        if layout is not self._layout:
            self._layout = None
            bind_source(call.source, logits)
            self._layout = layout
        call.source.logits = logits.data_ptr()
        if draft_logits is None:
            call.proposals.scan = 0
        else:
            bind_source(call.proposals, draft_logits)
            call.proposal_request_bytes = draft_logits.stride(0) * draft_logits.element_size()
        if (token := batch._seal.token) is not self._batch_token:  # type: ignore[attr-defined]
            self._batch_token = None
            bind_core(call, batch)
            if self.config.features:
                bind_features(call, batch)
            self._batch_token = token
        token = out._seal and out._seal.token  # a result made for this call has no seal
        if token is not self._out_token or not token:
            self._out_token = None
            bind_result(call, out if isinstance(out, SampleResult) else out.rows)
            self._out_token = token
        self._workspace.next_row.value = 0
        threads = 1
        if rows >= self._rows_for_two:
            threads = self._threads_for(rows, min(self._max_threads, torch.get_num_threads()))
        workers.run(variants.kernel("resolve"), (address(call),), threads)

    def _threads_for(self, rows: int, available: int) -> int:
        return max(1, min(available, rows, rows * self.config.vocab_size // LOGITS_PER_THREAD))


_samplers: WeakSet[CpuSampler] = WeakSet()


def _renew_locks() -> None:
    """After a fork, a lock may belong to a thread that no longer exists."""
    for sampler in _samplers:
        sampler._turn = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
