"""The kernels behind the `Sampler` and `Verifier` protocols."""

import os
import time
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig, dtype_name
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, check_verify
from . import variants, workers
from .binding import bind_core, bind_features, bind_source
from .kernels.records import Call
from .kernels.structs import address
from .workspace import Workspace

LOGITS_PER_THREAD = 2**20  # with fewer, waking a thread takes as long as the work it saves
_CORES = os.cpu_count() or 1


class CpuSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._max_threads = self._threads_for(config.max_rows, max(_CORES, torch.get_num_threads()))
        self._workspace = Workspace(config, self._max_threads)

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
        self._workspace.linked_call()
        names += variants.stages_for(self.config)
        workers.start(min(self._max_threads, torch.get_num_threads()) - 1)
        return WarmupReport(variants=tuple(names), seconds=time.perf_counter() - start)

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        self._draw(self._workspace.linked_call(), logits, batch, out)
        return out

    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        out = check_verify(self, logits, batch, draft_logits, out)
        call = self._workspace.linked_call()
        try:
            if draft_logits is not None:
                draft_logits = draft_logits.resolve_neg()
                bind_source(call.proposals, draft_logits)
                call.proposal_request_bytes = draft_logits.stride(0) * draft_logits.element_size()
            self._draw(call, logits, batch, out.rows)
        finally:
            call.proposals.scan = 0
        verdicts = call.verdicts
        verdicts.tokens, verdicts.counts = out.tokens.data_ptr(), out.counts.data_ptr()
        verdicts.status = out.status.data_ptr()
        variants.kernel("accept")(address(call))
        return out

    def _draw(self, call: Call, logits: Tensor, batch: Batch, out: SampleResult) -> None:
        logits = logits.resolve_neg()  # a lazily negated view holds the wrong signs in memory
        rows = call.rows = logits.shape[0]
        bind_source(call.source, logits)
        bind_core(call, batch, out)
        if self.config.features:
            bind_features(call, batch, out)
        self._workspace.next_row.value = 0
        threads = 1
        if rows > 1:
            threads = self._threads_for(rows, min(self._max_threads, torch.get_num_threads()))
        workers.run(variants.kernel("resolve"), (address(call),), threads)

    def _threads_for(self, rows: int, available: int) -> int:
        return max(1, min(available, rows, rows * self.config.vocab_size // LOGITS_PER_THREAD))
