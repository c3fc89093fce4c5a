"""One call on one rank, up to its entry in the final race, by either of two routes."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.masks import SamplingMasks
from ...interface.options import row_options
from ...interface.result import SampleResult, Status
from .canvas import Canvas
from .edits import masked, shifted
from .filters import Support
from .kernels import BANNING, Kernels
from .ranks import Ranks
from .search import Search
from .slices import Slice


class Entry(NamedTuple):
    """A rank's best kept token. Each field is [rows, 1]."""

    token: Tensor  # -1 for none
    logit: Tensor  # raw: whoever receives it applies the edits anew
    has_nan: Tensor


class Step:
    """After either route, `batch` has the first rank's seeds."""

    def __init__(
        self,
        ranks: Ranks,
        own: Slice,
        kernels: Kernels,
        config: SamplerConfig,
        canvas: Canvas,
        raw: Tensor,
        batch: Batch,
    ) -> None:
        self._ranks, self._own, self._kernels, self._config = ranks, own, kernels, config
        self._canvas, self._rows, self._raw = canvas, canvas.rows[: len(raw)], raw
        self._shown = self._rows.narrow(1, own.start, raw.shape[1]).copy_(raw)
        self.batch, (self.settings, self.options) = batch, row_options(batch, config)
        self._kept: Tensor | None = None
        self._kept_masks: SamplingMasks | None = None

    def draw_by_shortlist(self) -> Entry:
        """Beside every rank's likeliest tokens, a slice is cut by top-k and min-p as the row is."""
        ids = self._kernels.likeliest(self._rows, self.batch)
        ids = ids.masked_fill(~self._own.holds(ids), -1)  # every rank lists a forced token
        ids, logits = self._gather_with_seeds(ids, self._canvas.read(ids))
        with self._canvas.showing(ids.flatten(1), logits.flatten(1)) as rows:
            drawn = self._kernels.draw(rows, self.batch, filtered=True)
            self._kept_masks = drawn.masks
            return self._entry(drawn)

    def draw_by_search(self, search: Search) -> Entry:
        values, has_nan = self._edited
        peak = self._gather_with_seeds(values.amax(1, keepdim=True))[0].amax(1)
        support = Support(search, self._config, self.settings, self.options.reals, values, peak)
        self._kept = support.find()
        self._shown.masked_fill_(self._kept == -math.inf, -math.inf)
        drawn = self._kernels.draw(self._rows, self.batch, filtered=False)
        return self._entry(drawn)._replace(has_nan=has_nan)

    def reported(self) -> tuple[Tensor, Tensor]:
        """The slice's logits that the logprobs are of, and their temperature."""
        mode, temperature = self._config.logprobs_mode, self.settings.temperature
        if mode == "raw":
            return self._raw, torch.ones_like(temperature)
        if mode == "temperature":
            return self._edited[0], temperature
        if self._kept is not None:
            return self._kept, temperature
        assert self._kept_masks is not None
        return masked(self._shifted(), self._own, self._kept_masks), temperature

    @cached_property
    def _edited(self) -> tuple[Tensor, Tensor]:
        """The slice after the edits, free of NaN, and which rows had one."""
        values = self._shifted()
        if BANNING.isdisjoint(self._config.features):
            has_nan = values.amax(1, keepdim=True).isnan()
            return values.nan_to_num(-math.inf, math.inf, -math.inf).contiguous(), has_nan
        survey = self._kernels.survey(self._rows, self.batch)
        assert survey.masks is not None
        has_nan = survey.status[:, None] == Status.NAN
        return masked(values, self._own, survey.masks).contiguous(), has_nan

    def _shifted(self) -> Tensor:
        return shifted(self._raw, self._own.start, self.batch.state, self.settings, self.options)

    def _entry(self, drawn: SampleResult) -> Entry:
        status = drawn.status[:, None]
        token = drawn.tokens[:, None].int().masked_fill(status != Status.OK, -1)
        return Entry(token, self._canvas.read(token), status == Status.NAN)

    def _gather_with_seeds(self, *parts: Tensor) -> list[Tensor]:
        """Each rank's table gave an unseeded request a seed of its own, so take the first's."""
        slots, seed = self.options.slots, self.batch.seed
        own = seed.index_select(0, slots).view(torch.int32).view(-1, 2)
        *gathered, seeds = self._ranks.gather(*parts, own)
        low, high = seeds[:, 0].split(1, 1)
        self.settings = self.settings._replace(seed_low=low, seed_high=high)
        by_slot = own.new_zeros(len(seed), 2).index_copy_(0, slots, seeds[:, 0])
        self.batch = replace(self.batch, seed=by_slot)
        return gathered
