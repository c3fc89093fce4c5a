"""The Triton kernels behind the `Sampler` and `Verifier` protocols."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...interface.batch import Batch
from ...interface.call import admit_call, outside_graph
from ...interface.config import SamplerConfig
from ...interface.gate import Layout
from ...interface.result import SampleResult
from ...interface.sampler import WarmupReport
from ...interface.seals import derived
from ...interface.verification import VerifyResult, admit_verify
from .kernels.base.spec import Spec
from .kernels.verify import REQUESTS_AT_A_TIME
from .runtime import packing
from .runtime.grid import spread, staggered
from .runtime.launch import Launch, address, launcher, load
from .runtime.turns import Turns
from .runtime.variants import Key, variants
from .runtime.workspace import Workspace

_NO_FEATURES = (None,) * 6
_MOST_PLANS = 4096

# The launches that come first, with their arguments; the draw; its programs; and its arguments
# after the logits.
Launches = tuple[Sequence[tuple[Launch, tuple]], Launch, int, tuple]


class Plan(NamedTuple):
    """What follows from the logits' shape, strides and dtype, and is too slow to work out anew."""

    draw: Launch
    programs: int
    sizes: packing.Arguments  # the end of `Rows`


class CudaSampler:
    def __init__(
        self,
        device: torch.device,
        config: SamplerConfig,
        ptx: bool = True,
        spec: Spec | None = None,
    ) -> None:
        self.device, self.config, self._ptx = device, config, ptx
        self._spec = spec or Spec.of(config)
        self._featured, self._prepared = self._spec.featured, self._spec.prepared
        self._variants = variants(config, self._spec)
        self._launchers: dict[tuple, Launch] = {}
        self._workspace = Workspace(config, self._spec, device)
        self._plans: dict[tuple, Plan] = {}
        self._latest: tuple[object, Any] = None, None  # a call's key and its `Launches`
        self._turns = Turns(device)
        self._contexts = packing.contexts(config.watermark)

    def __reduce__(self) -> tuple[Any, ...]:  # a copy must not keep these addresses
        return CudaSampler, (self.device, self.config, self._ptx)

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        load(self._variants.values(), self.device, self._ptx)
        names = tuple(map(str, self._variants.values()))
        return WarmupReport(variants=names, seconds=time.perf_counter() - start)

    def sample(
        self, logits: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        if is_dynamo_compiling():
            return outside_graph(self.sample, logits, batch, out=out)
        logits, layout, batch, out = admit_call(self, logits, batch, out)
        with self._turns.lock:
            self._draw(logits, layout, batch, out, None)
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
        with self._turns.lock:
            self._draw(logits, layout, batch, out, draft_logits)
        requests, results, verdicts = derived(packing.verdicts, out)
        optional, runs = derived(packing.runs, batch)
        programs = -(-requests // REQUESTS_AT_A_TIME.value)
        self._launcher("accept")(programs, optional, results, (*runs, *verdicts, layout.shape[0]))
        return out

    def _draw(
        self,
        logits: Tensor,
        layout: Layout,
        batch: Batch,
        out: SampleResult | VerifyResult,
        drafts: Tensor | None,
    ) -> None:
        if not layout.shape[0]:
            return
        # A result made for this call has no seal, and draft logits may lie anywhere.
        kept = drafts is None and out._seal
        key = kept and (layout, logits.data_ptr() % 16, batch._seal.token, kept.token)  # type: ignore[attr-defined]
        known, launches = self._latest
        if not key or key != known:
            launches = self._launches(logits, layout, batch, out, drafts)
            self._latest = key, launches
        before, draw, programs, arguments = launches
        self._turns.follow()
        for launch, own in before:
            launch(*own)
        draw(programs, (address(logits), *layout.strides), *arguments)

    def _launches(
        self,
        logits: Tensor,
        layout: Layout,
        batch: Batch,
        out: SampleResult | VerifyResult,
        drafts: Tensor | None,
    ) -> Launches:
        key = layout, logits.data_ptr() % 16
        draw, programs, sizes = self._plans.get(key) or self._plan(key, logits)
        scratch, buffers = self._workspace.scratch, self._workspace.buffers
        results, reports, masks = derived(packing.results, out)
        if not self._featured:
            rows = derived(packing.settings, batch) + sizes
            return (), draw, programs, (rows, scratch, results, *_NO_FEATURES)
        settings, state, optional = derived(packing.featured, batch)
        rows, proposals = settings + sizes, packing.draft_logits(drafts, layout.dtype)
        before: list[tuple[Launch, tuple]] = []
        if self._prepared:
            own = layout.shape[0], rows, state, optional, buffers, self._contexts
            before.append((self._launcher("prepare"), own))
        if drafts is not None:
            aligned = packing.is_aligned(drafts, self.config.vocab_size)
            weigh = self._launcher("weigh_drafts", drafts.dtype, aligned)
            before.append((weigh, (programs, proposals, rows, scratch, optional, buffers)))
        features = state, optional, buffers, reports, masks, proposals
        return before, draw, programs, (rows, scratch, results, *features)

    def _plan(self, key: tuple, logits: Tensor) -> Plan:
        count, vocab_size = len(logits), self.config.vocab_size
        wanted = Key("draw", logits.dtype, packing.is_aligned(logits, vocab_size))
        if count >= self._spec.bulk_rows and wanted._replace(bulk=True) in self._variants:
            wanted = wanted._replace(bulk=True)
        spec = self._variants[wanted].spec
        grid = spread(self.device, count, vocab_size, spec.tile)
        if wanted.bulk and not spec.watermark:  # one such program can keep memory busy alone
            grid = staggered(grid, self.device, count, vocab_size * logits.itemsize)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = self._plans[key] = Plan(
            self._launcher(*wanted), count * grid.parts, (vocab_size, *grid)
        )
        return plan

    def _launcher(self, *key: object) -> Launch:
        if (launch := self._launchers.get(key)) is None:
            variant = self._variants[Key(*key)]  # type: ignore[arg-type]
            launch = self._launchers[key] = launcher(variant, self.device, self._ptx)
        return launch
