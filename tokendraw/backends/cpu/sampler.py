"""The kernels behind the `Sampler` protocol."""

import ctypes
import os
import time

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig, dtype_name
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from . import variants, workers
from .kernels.entry import COUNTER_BYTES, thread_scratch_bytes

LOGITS_PER_THREAD = 2**20  # with fewer, waking a thread takes as long as the work it saves
_CORES = os.cpu_count() or 1


class CpuSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._max_threads = self._threads_for(config.max_rows, max(_CORES, torch.get_num_threads()))
        self._thread_bytes = thread_scratch_bytes(config.vocab_size)
        size = COUNTER_BYTES + self._max_threads * self._thread_bytes
        self._scratch = torch.empty(size, dtype=torch.uint8, device=device)

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        variants.resolver()
        names = ["resolve"]
        for dtype in self.config.dtypes:
            variants.reader(dtype)
            names.append(f"scan[{dtype_name(dtype)}]")
        workers.start(min(self._max_threads, torch.get_num_threads()) - 1)
        return WarmupReport(variants=tuple(names), seconds=time.perf_counter() - start)

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        logits = logits.resolve_neg()  # a lazily negated view holds the wrong signs in memory
        rows, (row_stride, column_stride) = logits.shape[0], logits.stride()
        reader, scratch = variants.reader(logits.dtype), self._scratch.data_ptr()
        arguments = (
            scratch,
            self._thread_bytes,
            reader.scan.address,
            reader.read_group.address,
            logits.data_ptr(),
            rows,
            row_stride * logits.element_size(),
            column_stride,
            self.config.vocab_size,
            batch.slots.data_ptr(),
            batch.steps.data_ptr(),
            batch.seed.shape[0],
            batch.seed.data_ptr(),
            _address(batch.temperature),
            _address(batch.top_k),
            _address(batch.top_p),
            _address(batch.min_p),
            _address(batch.sample_index),
            out.tokens.data_ptr(),
            out.status.data_ptr(),
        )
        ctypes.memset(scratch, 0, COUNTER_BYTES)
        threads = self._threads_for(rows, min(self._max_threads, torch.get_num_threads()))
        workers.run(variants.resolver(), arguments, threads)
        return out

    def _threads_for(self, rows: int, available: int) -> int:
        return max(1, min(available, rows, rows * self.config.vocab_size // LOGITS_PER_THREAD))


def _address(setting: Tensor | None) -> int:
    return 0 if setting is None else setting.data_ptr()
