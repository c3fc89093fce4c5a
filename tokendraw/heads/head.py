"""The head of every backend: its screen or the plain matmul fills a buffer, for its sampler."""

import threading
import time
import warnings
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..interface.batch import Batch
from ..interface.call import admit_call, outside_graph
from ..interface.config import SamplerConfig, require_feature
from ..interface.errors import BackendWarning
from ..interface.gate import Layout, pass_logits
from ..interface.head import Projection, Screen
from ..interface.limits import GROUP
from ..interface.memory import ADDRESSED, check_plain
from ..interface.plain_head import project
from ..interface.quantised import can_screen
from ..interface.result import SampleResult
from ..interface.sampler import WarmupReport
from ..interface.verification import Verifier, VerifyResult, admit_verify
from ..registry.selection import create_sampler, select_backend


class RoutingHead:
    def __init__(
        self, projection: Projection, config: SamplerConfig, rows: int | None, backend: str
    ) -> None:
        weight = projection.weight
        self.config, self.device = config, weight.device
        self._projection, self._arguments = projection, (projection, config, rows, backend)
        self._given = {"weight": weight, "bias": projection.bias}
        self._layouts = {name: Layout(t) for name, t in self._given.items() if t is not None}
        self._sampler = create_sampler(self.device, config, backend=backend)
        self._lock = threading.RLock()
        self._screen: Screen | None = None
        create = select_backend(self.device, config, backend=backend).screen
        with torch.inference_mode(False):
            if create and rows != 0 and weight.stride(1) == 1 and can_screen(weight, config):
                self._screen = create(projection, config, rows and min(rows, config.max_rows))
            shape = config.max_rows, len(weight) + -len(weight) % GROUP
            self._buffer = torch.empty(shape, dtype=projection.dtype, device=self.device)
        self._views: dict[int, Tensor] = {}
        self.screened_rows = self._screen.max_rows if self._screen else 0
        self.refresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return RoutingHead, self._arguments

    def warmup(self) -> WarmupReport:
        start = time.perf_counter()
        with self._lock:
            variants = self._sampler.warmup().variants
            if self._screen:
                variants += self._screen.warmup().variants
            weight = self._projection.weight
            self.logits(weight.new_zeros(1, weight.shape[1]))  # the matmul's library starts up
        return WarmupReport(variants=variants, seconds=time.perf_counter() - start)

    def refresh(self) -> None:
        with self._lock, torch.no_grad():
            self._check_given()
            if self._screen:
                self._screen.refresh()
                self._copied = self._version()

    def logits(self, hidden: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return outside_graph(self.logits, hidden)
        hidden, projection = self._admit(hidden), self._projection
        out = hidden.new_empty(len(hidden), len(projection.weight), dtype=projection.dtype)
        with torch.no_grad():
            return project(projection, hidden, out)

    def sample(
        self, hidden: Tensor, batch: Batch, *, out: SampleResult | None = None
    ) -> SampleResult:
        if is_dynamo_compiling():
            return outside_graph(self.sample, hidden, batch, out=out)
        hidden = self._admit(hidden)
        with self._lock:
            logits = self._rows(hidden.shape[0])
            if self._screens(hidden, batch):
                _, _, batch, out = admit_call(self._sampler, logits, batch, out)
                self._fill_screened(hidden, batch, logits)
            else:
                self._fill_plain(hidden, logits)
            return self._sampler.sample(logits, batch, out=out)

    def verify(
        self,
        hidden: Tensor,
        batch: Batch,
        *,
        draft_logits: Tensor | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        if is_dynamo_compiling():
            return outside_graph(self.verify, hidden, batch, draft_logits=draft_logits, out=out)
        require_feature(self.config, "speculation", "verify")
        hidden, verifier = self._admit(hidden), cast(Verifier, self._sampler)
        with self._lock:
            logits = self._rows(hidden.shape[0])
            if draft_logits is None and self._screens(hidden, batch):
                _, _, batch, _, out = admit_verify(verifier, logits, batch, None, out)
                self._fill_screened(hidden, batch, logits)
            else:
                self._fill_plain(hidden, logits)
            return verifier.verify(logits, batch, draft_logits=draft_logits, out=out)

    def _admit(self, hidden: Tensor) -> Tensor:
        self._check_given()
        hidden, layout = pass_logits("hidden", hidden)
        weight = self._layouts["weight"]
        if len(layout.shape) != 2 or layout.shape[1] != weight.shape[1]:
            raise ValueError(
                f"hidden has shape {list(layout.shape)}, not [rows, {weight.shape[1]}]; "
                "pass hidden[None] for one row, or hidden[:, -1] for the last position"
            )
        if layout.dtype != weight.dtype:
            raise ValueError(f"hidden has dtype {layout.dtype}, but the weight has {weight.dtype}")
        if layout.device != self.device:
            raise ValueError(f"hidden is on {layout.device}, but the head is on {self.device}")
        return hidden

    def _check_given(self) -> None:
        """`.data` and `model.to` can change a parameter's form, and an engine can free it."""
        for name, known in self._layouts.items():
            tensor = cast(Tensor, self._given[name])
            passed, found = pass_logits(name, tensor)
            if passed is not tensor:
                check_plain(name, tensor)
            if _form(found) != _form(known):
                raise ValueError(
                    f"the {name} has changed its shape, strides, dtype or device; create a new head"
                )

    def _rows(self, rows: int) -> Tensor:
        if (view := self._views.get(rows)) is None:
            if rows > self.config.max_rows:
                most = self.config.max_rows
                raise ValueError(f"hidden has {rows} rows, more than max_rows={most}")
            with torch.inference_mode(False):
                view = self._views[rows] = self._buffer[:rows, : len(self._projection.weight)]
        return view

    def _screens(self, hidden: Tensor, batch: Batch) -> bool:
        return 0 < hidden.shape[0] <= self.screened_rows and not getattr(batch, "processors", None)

    def _fill_plain(self, hidden: Tensor, logits: Tensor) -> None:
        with torch.no_grad():
            project(self._projection, hidden, logits)

    def _fill_screened(self, hidden: Tensor, batch: Batch, logits: Tensor) -> None:
        screen = cast(Screen, self._screen)
        if self._version() != self._copied or screen.is_stale():
            change = "the head's weight has changed; call refresh() after each change"
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{change}, and before a graph is captured")
            warnings.warn(f"{change}, or a draw has to wait for it", BackendWarning, stacklevel=3)
            self.refresh()
        screen.fill(hidden, batch, logits)

    def _version(self) -> tuple[int, int]:
        """What the host can see of a change. A write through `.data` is for the screen to find."""
        weight = self._projection.weight
        place = weight.data_ptr() if self.device.type in ADDRESSED else 0
        return place, 0 if weight.is_inference() else weight._version


def _form(layout: Layout) -> tuple[Any, ...]:
    return layout.shape, layout.strides, layout.dtype, layout.device
