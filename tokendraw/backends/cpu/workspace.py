"""A sampler's scratch memory, and the parts of its structs that no call changes."""

import ctypes
from itertools import accumulate
from typing import Any

import torch

from ...interface.config import SamplerConfig
from ...interface.features import LOGPROBS_MODES, LOGPROBS_SOURCES
from ...interface.limits import GROUP
from ...interface.watermark import SCOPES
from . import variants
from .kernels.records import RUN, SHORTLIST, Call, Draw

_CACHE_LINE = 128
# The views of a row besides the raw one, and the stage that each serves.
_VIEWS = {"edited": "edit", "trimmed": "extra_filter", "proposal": "rejection"}


class Workspace:
    """One allocation: the row counter, then for each thread a `Draw` and its buffers."""

    def __init__(self, config: SamplerConfig, threads: int) -> None:
        self._config, self._threads = config, threads
        self._stages = variants.stages_for(config)
        self._groups = -(-config.vocab_size // GROUP)
        self._views = ["raw", *(view for view, stage in _VIEWS.items() if stage in self._stages)]
        sizes = self._buffer_sizes()
        starts = list(
            accumulate((size + -size % _CACHE_LINE for size in sizes.values()), initial=0)
        )
        self._offsets, thread_bytes = dict(zip(sizes, starts, strict=False)), starts[-1]
        self._memory = torch.empty(
            _CACHE_LINE + threads * thread_bytes, dtype=torch.uint8, device="cpu"
        )
        self.next_row = ctypes.c_int64.from_address(self._memory.data_ptr())
        self._call, self._linked = Call(), False
        self._call.next_row = self._memory.data_ptr()
        self._call.draws = self._memory.data_ptr() + _CACHE_LINE
        self._call.thread_bytes = thread_bytes

    def linked_call(self) -> Call:
        """The `Call` to fill in. The first use compiles the config's stages."""
        if not self._linked:
            addresses = {name: variants.stage(name).address for name in self._stages}
            self._link_call(addresses)
            for thread in range(self._threads):
                self._link_draw(self._call.draws + thread * self._call.thread_bytes, addresses)
            self._linked = True
        return self._call

    def _buffer_sizes(self) -> dict[str, int]:
        draw: Any = Draw
        maxima_bytes = 4 * (self._groups + -self._groups % GROUP)
        sizes = {"draw": ctypes.sizeof(draw), "opened": 4 * RUN * GROUP}
        sizes |= dict.fromkeys(self._views, maxima_bytes)
        sizes |= dict.fromkeys(("listed", "listed_ids"), 4 * (SHORTLIST + GROUP))
        sizes["listed_maxima"] = 4 * GROUP
        if "edit" in self._stages:
            sizes |= {"kinds": self._groups, "banned": 8 * self._groups}
        if "dry" in self._stages:
            sizes["repeats"] = self._groups * GROUP
        return sizes

    def _link_call(self, addresses: dict[str, int]) -> None:
        call, config = self._call, self._config
        for name, function in addresses.items():
            if hasattr(call.stages, name):
                setattr(call.stages, name, function)
        call.order = variants.packed_order(config.order)
        source, call.logprobs.as_vllm, call.logprobs.logits = LOGPROBS_MODES[config.logprobs_mode]
        call.logprobs.mode = LOGPROBS_SOURCES.index(source)
        call.logprobs.top_width = config.max_logprobs
        call.logprobs.named_width = config.max_logprob_token_ids
        if config.watermark is not None:
            call.watermark.context_width = config.watermark.context_width
            call.watermark.scope = SCOPES.index(config.watermark.deduplicate_contexts)

    def _link_draw(self, start: int, addresses: dict[str, int]) -> None:
        ctypes.memset(start, 0, self._offsets["opened"])
        draw = Draw.from_address(start)  # type: ignore[attr-defined]
        for view in self._views:
            row = getattr(draw, view)
            row.vocab_size, row.groups, row.draw = self._config.vocab_size, self._groups, start
            row.opened, row.maxima = start + self._offsets["opened"], start + self._offsets[view]
            row.read = addresses.get(f"read_{view}", 0)
        draw.shortlist.logits = start + self._offsets["listed"]
        draw.shortlist.maxima = start + self._offsets["listed_maxima"]
        draw.shortlist_ids = start + self._offsets["listed_ids"]
        for name in self._offsets.keys() & {"kinds", "banned", "repeats"}:
            setattr(draw.edits, name, start + self._offsets[name])
