"""Binds a head's tensors to the screen's kernels, and runs those."""

import hashlib
import time
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import numba
import torch
from torch import Tensor

from ....interface.batch import Batch
from ....interface.config import SamplerConfig
from ....interface.head import Projection
from ....interface.limits import GROUP
from ....interface.plain_head import project
from ....interface.quantised import MOST_STRIKES, SKIPS, SWEEP, QuantisedHead
from ....interface.sampler import WarmupReport
from .. import variants
from ..binding import bind_core, bind_features, data
from ..cache import compile_cached
from ..simd.structs import address
from ..workspace import Workspace
from . import team
from .bounds import bound_logits
from .records import Job
from .settling import begin, settle

_KERNELS = (begin, bound_logits, settle)
_DEFAULT_ROWS = 4
_LEAST_WEIGHTS = 2**22  # a smaller head is multiplied before a screen has paid for its calls
_CODES_PER_THREAD = 2**21  # with fewer, waking a thread takes as long as the work it saves
_RESCORED_SHARE = 8  # of the tokens, one in this many: rescoring has one thread, and no order
_LOST_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}


def create_screen(
    projection: Projection, config: SamplerConfig, rows: int | None
) -> "CpuScreen | None":
    if rows is None and config.vocab_size * projection.weight.shape[1] < _LEAST_WEIGHTS:
        return None
    return CpuScreen(projection, config, rows or min(_DEFAULT_ROWS, config.max_rows))


class CpuScreen:
    def __init__(self, projection: Projection, config: SamplerConfig, rows: int) -> None:
        self.max_rows, self._projection, self._config = rows, projection, config
        copy = self._copy = QuantisedHead(projection.weight, config.vocab_size)
        (tokens, columns), width = copy.codes.shape, projection.weight.shape[1]
        self._workspace = Workspace(config, 1)
        self._scratch = scratch = {
            name: torch.zeros(shape, dtype=torch.float32, device="cpu")
            for names, shape in (
                (("lower", "upper"), (rows, tokens)),
                (("hidden", "whole"), (rows, columns)),
                (("steps", "reaches", "shifts"), (rows,)),
                (("bias",), (0 if projection.bias is None else tokens,)),
                (("sums",), (GROUP + columns,)),  # and after them a row of the weight
            )
            for name in names
        }
        self._hidden = scratch["hidden"][:, :width]
        self._kind, self._strikes, self._skips = (0, 0), 0, 0  # of the back-off
        self._upper = scratch["upper"][:, : config.vocab_size]

        job = self.job = Job()
        for name, tensor in scratch.items():
            setattr(job, name, data(tensor))
        for name in ("codes", "scales", "radii", "mean", "witnesses", "checksums"):
            setattr(job, name, data(getattr(copy, name)))
        job.column_scales, job.tokens, job.columns = data(copy.columns), tokens, columns
        job.vocab_size, job.item_bytes = config.vocab_size, projection.weight.itemsize
        job.row_bytes = projection.weight.stride(0) * job.item_bytes
        job.reader.vocab_size, job.reader.stride = width, 1
        job.reader.opened = data(scratch["sums"][GROUP:])
        job.scale, job.lost_bits = projection.scale, _LOST_BITS[projection.dtype]  # type: ignore[assignment]
        if (cap := projection.soft_cap) is not None:
            job.cap, job.inverse_cap = cap, 1 / cap  # type: ignore[assignment]
        job.budget = max(tokens // _RESCORED_SHARE, _LEAST_WEIGHTS // width)

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        self._link()
        for source in _KERNELS:
            _kernel(source)
        names = tuple(f"screen[{source.__name__}]" for source in _KERNELS)
        return WarmupReport(variants=names, seconds=time.perf_counter() - start)

    def fill(self, hidden: Tensor, batch: Batch, logits: Tensor) -> None:
        if not self.job.call:
            self._link()
        call, rows = self._workspace.linked_call(), hidden.shape[0]
        call.rows = rows
        bind_core(call, batch)
        if self._config.features:
            bind_features(call, batch)
        with torch.no_grad():
            if self._screen(hidden):
                logits[:, : self._config.vocab_size].copy_(self._upper[:rows])
            else:
                self.job.rescored = rows * self._config.vocab_size
                project(self._projection, hidden, logits)

    def is_stale(self) -> bool:
        return self.job.stale

    def refresh(self) -> None:
        self._copy.refresh()
        self.job.weight, self.job.stale = data(self._projection.weight), False
        self._strikes = self._skips = 0

    def _screen(self, hidden: Tensor) -> bool:
        """Whether the upper bounds now stand in for the logits."""
        job, vocab_size = address(self.job), self._config.vocab_size
        self._hidden[: hidden.shape[0]].copy_(hidden)
        if not _kernel(begin)(job) or self._backs_off(hidden.shape[0]):
            return False
        if (bias := self._projection.bias) is not None:
            self._scratch["bias"][:vocab_size].copy_(bias[:vocab_size])
        self.job.sweep = (self.job.sweep + 1) % SWEEP
        team.run(_kernel(bound_logits), job, self._threads())
        settled = not self.job.stale and bool(_kernel(settle)(job))
        self._strikes = min(max(self._strikes + (-1 if settled else 2), 0), MOST_STRIKES)
        self._skips = SKIPS if self._strikes == MOST_STRIKES else 0
        return settled

    def _backs_off(self, rows: int) -> bool:
        """Other settings get a fresh start, as does a batch that has halved or doubled."""
        if (kind := (self.job.kind, rows.bit_length())) != self._kind:
            self._kind, self._strikes, self._skips = kind, 0, 0
        self._skips -= 1
        return self._skips >= 0

    def _threads(self) -> int:
        return max(1, min(torch.get_num_threads(), self._copy.codes.numel() // _CODES_PER_THREAD))

    def _link(self) -> None:
        call, bounds = self._workspace.linked_call(), variants.reader(torch.float32)
        call.source.scan, call.source.read = bounds.scan.address, bounds.read.address
        self.job.reader.read = variants.reader(self._projection.weight.dtype).read.address
        self.job.call = address(call)  # type: ignore[assignment]


@cache
def _kernel(source: Callable[..., Any]) -> Any:
    """`compile_cached` watches the sampler's sources, so the name stands for the rest."""
    package = files("tokendraw")
    own = (package / "backends" / "cpu" / "head").iterdir()
    paths = sorted((path for path in own if path.name.endswith(".py")), key=str)
    text = b"".join(path.read_bytes() for path in [*paths, package / "interface" / "quantised.py"])
    name = f"{source.__name__}_{hashlib.sha256(text).hexdigest()[:16]}"
    if source is bound_logits:
        return compile_cached(numba.cfunc, source, name)
    return compile_cached(numba.njit, source, name, nogil=True)
