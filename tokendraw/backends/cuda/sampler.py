"""The Triton kernel behind the `Sampler` protocol."""

import time

import torch
import triton
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig
from ...interface.limits import GROUP
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from .launch import Launch, launcher
from .variants import variants

_PROGRAMS_PER_UNIT = 2  # as many as fit on a multiprocessor at once


class CudaSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._variants = {(v.dtype, v.aligned): v for v in variants(config)}
        self._launchers: dict[tuple[torch.dtype, bool], Launch] = {}
        self._groups = triton.cdiv(config.vocab_size, GROUP)
        self._vector_columns = triton.cdiv(config.vocab_size, 8) * 8
        on_gpu = device.type == "cuda"
        units = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
        self._programs = units * _PROGRAMS_PER_UNIT

        counters = config.max_rows
        size = counters + config.max_rows * 2 * self._groups
        workspace = torch.empty(size, dtype=torch.int32, device=device)
        self._arrivals = workspace[:counters].zero_()  # each call leaves them at zero again
        self._summaries = workspace[counters:].view(torch.float32)

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        for key in self._variants:
            self._load(key)
        names = tuple(map(str, self._variants.values()))
        return WarmupReport(variants=names, seconds=time.perf_counter() - start)

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        rows, columns = logits.shape
        if rows == 0:
            return out
        row_stride, column_stride = logits.stride()
        aligned = (
            column_stride == 1
            and columns >= self._vector_columns
            and logits.data_ptr() % 16 == 0
            and (row_stride % 8 == 0 or rows == 1)
        )
        key = logits.dtype, aligned
        launch = self._launchers.get(key) or self._load(key)

        tiles = -(-self._groups // self._variants[key].tile)
        tiles_per_part = min(tiles, -(-rows * tiles // self._programs))
        parts = -(-tiles // tiles_per_part)
        given, settings = 0, []
        optional = batch.temperature, batch.top_k, batch.top_p, batch.min_p, batch.sample_index
        for bit, setting in enumerate(optional):
            given |= (setting is not None) << bit
            settings.append(batch.seed if setting is None else setting)  # unread, but a pointer
        launch(
            rows * parts,
            logits, row_stride, column_stride, self.config.vocab_size,
            batch.slots, batch.steps, batch.seed, *settings, given, batch.seed.shape[0],
            out.tokens, out.status,
            self._arrivals, self._summaries, parts, tiles_per_part,
        )  # fmt: skip
        return out

    def _load(self, key: tuple[torch.dtype, bool]) -> Launch:
        launch = self._launchers[key] = launcher(self._variants[key], self.device)
        return launch
