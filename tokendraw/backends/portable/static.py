"""Splits a call into chunks whose shapes follow from a power of two, with no read of the device."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.drafts import Drafts
from ...interface.options import RowOptions, row_options
from ...interface.orders import CORE_FILTERS
from ...interface.rows import RowSettings
from ...interface.state import RequestState
from ...interface.watermark import Watermark
from .bisection import bisect, float_ranges
from .chunk import Chunk, row_cost
from .needs import greatest_needs
from .rejection import Proposals
from .staging import Fields, Staging


class StaticChunks:
    def __init__(self, device: torch.device, config: SamplerConfig) -> None:
        # Graphs are cached by their arguments, among which a key must not be.
        self._config = replace(config, watermark=config.watermark and Watermark(key=0))
        self._device, self._needs = device, greatest_needs(config)
        self._staging = Staging(device, config, row_cost(config.vocab_size, self._needs))
        with torch.inference_mode(False):
            self.search = partial(bisect, float_ranges(device))
        self.turn = threading.Lock()  # one call at a time has the staging buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._device, self._config)  # a copy gets buffers of its own

    def split(
        self,
        logits: Tensor,
        batch: Batch,
        draft_logits: Tensor | None,
        run: Callable[..., Any],
        end_graph: Callable[[], None],
    ) -> Iterator[tuple[Tensor, Chunk, Proposals | None]]:
        """Each copy into the buffers ends a graph, so that only it depends on the call's sizes."""
        staging, config, needs = self._staging, self._config, self._needs
        state = None if batch.state is None else replace(batch.state, config=config)
        absent = {name for name in CORE_FILTERS if getattr(batch, name) is None}
        end_graph()
        staging.load_settings(batch)
        for start in range(0, len(logits), staging.capacity):
            rows = slice(start, min(start + staging.capacity, len(logits)))
            end_graph()
            raw, fields = staging.load_rows(logits, batch, rows)
            drafts = proposals = None
            if "speculation" in config.features:
                end_graph()
                drafts = staging.load_drafts(batch.drafts, rows)
            settings, options = run(_look_up, fields, drafts, state, config)
            chunk = Chunk(
                rows=rows,
                settings=settings,
                needs=needs._replace(steps=needs.steps - absent),
                options=options,
                state=state,
                grammar_mask=dict(fields).get("grammar_mask"),
                watermark_skip=dict(fields).get("watermark_skip"),
            )
            if draft_logits is not None and batch.drafts is not None:
                proposals = staging.load_proposals(batch.drafts, draft_logits, rows)
            yield raw, chunk, proposals
        end_graph()


def _look_up(
    fields: Fields,
    drafts: tuple[Tensor, Tensor] | None,
    state: RequestState | None,
    config: SamplerConfig,
) -> tuple[RowSettings, RowOptions]:
    """`drafts` has each row's own tokens, and its depth."""
    tentative = None
    if drafts is not None:
        tokens, depths = drafts
        owners = torch.arange(len(depths), device=depths.device)
        tentative = Drafts(tokens=tokens, owners=owners, depths=depths)
    return row_options(Batch(**dict(fields), drafts=tentative, state=state), config)  # type: ignore[arg-type]
