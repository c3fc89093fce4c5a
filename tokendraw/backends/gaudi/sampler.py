"""The `Sampler` for Gaudi: a fixed sequence of graphs for each bucket of rows."""

import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import admit_call, check_logits
from ...interface.config import SamplerConfig
from ...interface.errors import BackendError
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, accept_drafts, admit_verify
from ...interface.watermark import Watermark
from ..portable.chunk import Chunk, row_cost
from ..portable.pipeline import Pipeline
from ..portable.results import write_outcome
from . import results, stages
from .bisection import float_ranges
from .kernels import GaudiKernels
from .needs import greatest_needs
from .runtime import runtime_for
from .staging import Fields, Staging
from .startup import check_known_answers, holds_int64
from .warmup import Rehearsal


class GaudiSampler:
    """Reads nothing back from the device, and so does all the work that a row could ask for.

    That is each feature in the config, and each filter that the batch has a tensor for. Raises
    `BackendError` for a float64 watermark, or if the device gets the noise's known answers wrong.
    """

    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        if config.watermark and config.watermark.float64:
            raise BackendError("Gaudi has no float64; give the Watermark float64=False")
        self.device, self.config = device, config
        # Compiled stages are cached by their arguments, among which a key must not be.
        self._keyless = replace(config, watermark=config.watermark and Watermark(key=0))
        self._runtime = runtime_for(device)
        check_known_answers(self._runtime, device)
        self._holds_int64 = holds_int64(self._runtime, device)
        self._needs = greatest_needs(config)
        self._staging = Staging(device, config, row_cost(config.vocab_size, self._needs))
        with torch.inference_mode(False):
            self._ranges = float_ranges(device)
        self._runtime.end_graph()
        self._turn = threading.Lock()  # one call at a time has the staging buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device, self.config)  # a copy gets buffers of its own

    def warmup(self) -> WarmupReport:
        """Run every stage at every bucket, with a table's `batch` and `commit` around them."""
        start = time.perf_counter()
        variants = Rehearsal(self).run(int64_seeds=self._holds_int64)
        return WarmupReport(variants=variants, seconds=time.perf_counter() - start)

    @torch.no_grad()
    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        if out is None and "masks" in self.config.features:
            check_logits(logits)
            out = results.sample_result(len(logits), self.device, self.config)
        logits, _, batch, out = admit_call(self, logits, batch, out)
        with nullcontext() if torch.compiler.is_compiling() else self._turn:
            self._fill(out, logits, batch, None)
        return out

    @torch.no_grad()
    def verify(
        self,
        logits: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        if out is None and "masks" in self.config.features:
            out = results.verify_result(batch, self.config)
        logits, _, batch, draft_logits, out = admit_verify(self, logits, batch, draft_logits, out)
        with nullcontext() if torch.compiler.is_compiling() else self._turn:
            self._fill(out.rows, logits, batch, draft_logits)
        accept_drafts(batch, out)
        self._runtime.end_graph()
        return out

    def _fill(
        self, out: SampleResult, logits: Tensor, batch: Batch, draft_logits: Tensor | None
    ) -> None:
        if batch.seed.ndim == 1 and not self._holds_int64:
            raise ValueError(
                "seed is an int64 tensor, which this device cuts to 32 bits; give a Batch int32 "
                "[slots, 2] (low half, high half), or give tokendraw.sample a list"
            )
        runtime, staging, config = self._runtime, self._staging, self.config
        runtime.end_graph()
        staging.load_settings(batch)
        for start in range(0, len(logits), staging.capacity):
            rows, proposals = slice(start, min(start + staging.capacity, len(logits))), None
            runtime.end_graph()
            raw, fields = staging.load_rows(logits, batch, rows)
            chunk = self._look_up(batch, rows, fields)
            if draft_logits is not None and batch.drafts is not None:
                proposals = staging.load_proposals(batch.drafts, draft_logits, rows)
            kernels = GaudiKernels(runtime, self._ranges, config.vocab_size, chunk.settings)
            write_outcome(Pipeline(kernels, config, chunk).draw(raw, proposals), out, rows)
        runtime.end_graph()

    def _look_up(self, batch: Batch, rows: slice, fields: Fields) -> Chunk:
        drafts = None
        if "speculation" in self.config.features:
            self._runtime.end_graph()
            drafts = self._staging.load_drafts(batch.drafts, rows)
        state = None if batch.state is None else replace(batch.state, config=self._keyless)
        settings, options = self._runtime.run(stages.look_up, fields, drafts, state, self._keyless)
        absent = {name for name in ("min_p", "top_k", "top_p") if getattr(batch, name) is None}
        by_name = dict(fields)
        return Chunk(
            rows=rows,
            settings=settings,
            needs=self._needs._replace(steps=self._needs.steps - absent),
            options=options,
            state=state,
            grammar_mask=by_name.get("grammar_mask"),
            watermark_skip=by_name.get("watermark_skip"),
        )
