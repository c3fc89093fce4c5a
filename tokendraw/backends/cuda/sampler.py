"""The Triton kernels behind the `Sampler` and `Verifier` protocols."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, check_verify
from . import packing
from .grid import Grid, spread, staggered
from .kernels.drafts import REQUESTS_AT_A_TIME
from .launch import Launch, address, launcher, load
from .spec import Spec
from .variants import Key, variants
from .workspace import Workspace

_NO_FEATURES = (None,) * 6
_MOST_LAYOUTS = 4096


class Layout(NamedTuple):
    """What follows from the logits' shape, strides and dtype, and is too slow to work out anew."""

    draw: Launch
    programs: int
    grid: Grid


class CudaSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._spec = Spec.of(config)
        self._featured, self._prepared = self._spec.featured, self._spec.prepared
        self._variants = variants(config)
        self._launchers: dict[tuple, Launch] = {}
        self._workspace = Workspace(config, self._spec, device)
        self._layouts: dict[tuple, Layout] = {}
        self._contexts = packing.contexts(config.watermark)

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaSampler, (self.device, self.config)  # a copy must not keep these addresses

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        load(self._variants.values(), self.device)
        names = tuple(map(str, self._variants.values()))
        return WarmupReport(variants=names, seconds=time.perf_counter() - start)

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        out = check_call(self, logits, batch, out)
        self._draw(logits, batch, out, None)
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
        self._draw(logits, batch, out.rows, draft_logits)
        assert batch.drafts is not None and batch.drafts.first_rows is not None
        tensors = batch.slots, batch.drafts.first_rows, out.tokens, out.counts, out.status
        self._launcher("accept")(
            -(-out.tokens.shape[0] // REQUESTS_AT_A_TIME.value),
            packing.extras(batch),
            (address(out.rows.tokens), address(out.rows.status)),
            (*map(address, tensors), logits.shape[0]),
        )
        return out

    def _draw(self, logits: Tensor, batch: Batch, out: SampleResult, drafts: Tensor | None) -> None:
        if logits.is_neg():  # a lazily negated view holds the wrong signs in memory
            logits = logits.resolve_neg()
        shape, strides = logits.shape, logits.stride()
        if not shape[0]:
            return
        key = shape, strides, logits.dtype, logits.data_ptr() % 16
        draw, programs, grid = self._layouts.get(key) or self._lay_out(key, logits)
        rows, scratch = packing.rows(batch, self.config.vocab_size, grid), self._workspace.scratch
        features: tuple = _NO_FEATURES
        if self._featured:
            drafts = None if drafts is None else drafts.resolve_neg()
            state, extras = packing.state(batch.state), packing.extras(batch)
            more, proposals = self._workspace.more, packing.draft_logits(drafts, logits.dtype)
            reports = packing.reports(out.logprobs), packing.masks(out.masks)
            features = (state, extras, more, *reports, proposals)
            if self._prepared:
                self._launcher("prepare")(shape[0], rows, state, extras, more, self._contexts)
            if drafts is not None:
                aligned = packing.is_aligned(drafts, self.config.vocab_size)
                weigh = self._launcher("weigh_drafts", drafts.dtype, aligned)
                weigh(programs, proposals, rows, scratch, extras, more)
        results = address(out.tokens), address(out.status)
        draw(programs, (address(logits), *strides), rows, scratch, results, *features)

    def _lay_out(self, key: tuple, logits: Tensor) -> Layout:
        count, vocab_size = len(logits), self.config.vocab_size
        wanted = Key("draw", logits.dtype, packing.is_aligned(logits, vocab_size))
        if count >= self._spec.bulk_rows and wanted._replace(bulk=True) in self._variants:
            wanted = wanted._replace(bulk=True)
        spec = self._variants[wanted].spec
        grid = spread(self.device, count, vocab_size, spec.tile)
        if wanted.bulk and not spec.watermark:  # one such program can keep memory busy alone
            grid = staggered(grid, self.device, count, vocab_size * logits.itemsize)
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        layout = self._layouts[key] = Layout(self._launcher(*wanted), count * grid.parts, grid)
        return layout

    def _launcher(self, *key: object) -> Launch:
        if (launch := self._launchers.get(key)) is None:
            variant = self._variants[Key(*key)]  # type: ignore[arg-type]
            launch = self._launchers[key] = launcher(variant, self.device)
        return launch
