"""The Triton kernels behind the `Sampler` and `Verifier` protocols."""

import time
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.call import check_call
from ...interface.config import SamplerConfig
from ...interface.limits import GROUP
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.verification import VerifyResult, check_verify
from . import packing
from .kernels.drafts import REQUESTS_AT_A_TIME
from .launch import Launch, address, launcher, load
from .spec import Spec
from .variants import BULK_ROWS, Key, variants
from .workspace import Workspace

_PROGRAMS_PER_UNIT = 2  # as many as fit on a multiprocessor at once
_NO_FEATURES = (None,) * 6


@lru_cache
def _resident_programs(device: torch.device) -> int:
    if device.type != "cuda":  # interpreted: enough for rows to be split, as on a GPU
        return 16
    return torch.cuda.get_device_properties(device).multi_processor_count * _PROGRAMS_PER_UNIT


class CudaSampler:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        self.device, self.config = device, config
        self._spec = Spec.of(config)
        self._featured = self._spec.featured
        self._variants = variants(config)
        self._launchers: dict[tuple, Launch] = {}
        self._workspace = Workspace(config, self._spec, device)
        self._programs = _resident_programs(device)
        self._contexts = (0, 0, 0)
        if watermark := config.watermark:
            scope = watermark.deduplicate_contexts
            self._contexts = (watermark.context_width, int(scope != "none"), int(scope == "all"))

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
        count, vocab_size = logits.shape[0], self.config.vocab_size
        if count == 0:
            return
        # A lazily negated view holds the wrong signs in memory.
        logits, drafts = logits.resolve_neg(), None if drafts is None else drafts.resolve_neg()
        key: tuple = ("draw", logits.dtype, packing.is_aligned(logits, vocab_size))
        tile, scratch = self._spec.tile, self._workspace.scratch
        if count >= BULK_ROWS and (*key, True) in self._variants:
            key, tile = (*key, True), self._spec.bulk_tile
        # Few rows are each spread over many programs. The summaries do not depend on how.
        tiles = -(-vocab_size // (GROUP * tile))
        tiles_per_part = min(tiles, -(-count * tiles // self._programs))
        parts = -(-tiles // tiles_per_part)
        rows = packing.rows(batch, vocab_size, parts, tiles_per_part)
        features: tuple = _NO_FEATURES
        if self._featured:
            state, extras = packing.state(batch.state), packing.extras(batch)
            more, proposals = self._workspace.more, packing.draft_logits(drafts, logits.dtype)
            reports = packing.reports(out.logprobs), packing.masks(out.masks)
            features = (state, extras, more, *reports, proposals)
            if self._spec.prepared:
                self._launcher("prepare")(count, rows, state, extras, more, self._contexts)
            if drafts is not None:
                weigh = self._launcher(
                    "weigh_drafts", drafts.dtype, packing.is_aligned(drafts, vocab_size)
                )
                weigh(count * parts, proposals, rows, scratch, extras, more)
        self._launcher(*key)(
            count * parts,
            (address(logits), *logits.stride()),
            rows,
            scratch,
            (address(out.tokens), address(out.status)),
            *features,
        )

    def _launcher(self, *key: object) -> Launch:
        if (launch := self._launchers.get(key)) is None:
            variant = self._variants[Key(*key)]  # type: ignore[arg-type]
            launch = self._launchers[key] = launcher(variant, self.device)
        return launch
