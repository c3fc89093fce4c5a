"""A chunk of rows from logits to a result, through each of the contract's stages in turn."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.features import LOGPROBS_MODES, LogprobsMode
from ...interface.masks import write_masks
from ...interface.noise import Purpose, coin
from ...interface.options import RowOptions
from ...interface.result import SampleResult, Status
from ...interface.rows import RowSettings
from ...interface.state import Uses
from . import contract
from .edits import edit, forced_by_budget
from .rejection import reject_drafts
from .reports import write_logprobs
from .request import Request, unpack
from .watermark import marked_noise


@dataclass(frozen=True)
class Pipeline:
    """Rows `rows` of `batch`. `raw`, `settings` and `options` hold those rows alone."""

    config: SamplerConfig
    batch: Batch
    rows: slice
    raw: Tensor
    settings: RowSettings
    options: RowOptions

    def write(self, out: SampleResult, draft_logits: Tensor | None = None) -> None:
        status = contract.statuses(self.edited, self.settings)
        drawn = (status == Status.OK) & ~self.settings.padding
        tokens = contract.race(self.levels, self.noise)
        if draft_logits is not None:
            tokens = self._under_rejection(tokens, draft_logits)
        tokens = tokens.where(drawn, 0)
        out.tokens[self.rows], out.status[self.rows] = tokens[:, 0], status[:, 0]
        if (masks := out.masks) is not None:
            kept = (self.kept & drawn).to(masks.counts.device)
            write_masks(
                kept, *(t[self.rows] for t in (masks.counts, masks.token_ids, masks.packed))
            )
        if out.logprobs is not None:
            assert self.options.logprobs is not None and self.options.named is not None
            mode = LOGPROBS_MODES[self.config.logprobs_mode]
            asked = self.options.logprobs.where(drawn, -1), self.options.named
            write_logprobs(out.logprobs, self.rows, mode, *self._reported(mode), tokens, *asked)

    def _reported(self, mode: LogprobsMode) -> tuple[Tensor, Tensor | float]:
        """The logits that logprobs are of, and their temperature."""
        if mode.source == "raw":
            return self.raw, 1.0
        logits = self.processed if mode.source == "processed" else self.edited
        temperature = self.settings.temperature
        if mode.as_vllm:
            greedy = temperature == 0
            return self.edited.where(greedy, logits), temperature.masked_fill(greedy, 1)
        return logits, temperature

    @cached_property
    def requests(self) -> dict[int, Request]:
        """For the rows that are neither padding nor invalid."""
        if self.batch.state is None:
            return {}
        settings, options, requests = self.settings, self.options, {}
        for row in (~settings.padding & ~settings.invalid).nonzero()[:, 0].tolist():
            tentative = []
            if options.drafts is not None and options.depths is not None:
                tentative = options.drafts[row, : options.depths[row]].tolist()
            slot, step = int(options.slots[row]), int(settings.step[row])
            requests[row] = Request.read(self.batch.state, slot, step, tentative)
        return requests

    @cached_property
    def edited(self) -> Tensor:
        """A forced token overrides all else, and the batch's overrides the thinking budget's."""
        grammar, forced = self.batch.grammar_mask, self.options.forced
        if not self.requests and grammar is None and forced is None:
            return self.raw
        edited = self.raw.cpu().numpy().copy()
        for row, logits in enumerate(edited):
            token = -1 if forced is None else int(forced[row])
            allowed = None if grammar is None else unpack(grammar[self.rows][row], len(logits))
            if request := self.requests.get(row):
                with np.errstate(all="ignore"):
                    logits[:] = edit(logits, request, allowed)
                token = token if token >= 0 else forced_by_budget(request)
            if allowed is not None:
                logits[~allowed] = -math.inf
            if token >= 0:
                logits[:], logits[token] = -math.inf, 0
        return torch.from_numpy(edited).to(self.raw.device)

    @cached_property
    def kept(self) -> Tensor:
        """The support, by id."""
        values, order = contract.ranked(self.edited)
        reals = self.options.reals if "filters" in self.config.features else None
        spared = self._spared().gather(1, order) if "xtc_spared" in self.config.features else None
        kept = contract.support(values, self.settings, reals, self.config.order, spared)
        return torch.empty_like(kept).scatter_(1, order, kept)

    def _spared(self) -> Tensor:
        spared = torch.zeros_like(self.edited, dtype=torch.bool)
        for row, request in self.requests.items():
            if request.uses(Uses.SPARED):
                spared[row, request.ids("spared")] = True
        return spared

    @cached_property
    def processed(self) -> Tensor:
        return self.edited.where(self.kept, -math.inf)

    @cached_property
    def levels(self) -> Tensor:
        return contract.levels_of(self.processed.double(), self.settings.temperature)

    @cached_property
    def noise(self) -> Tensor:
        settings, watermark = self.settings, self.config.watermark
        noise = contract.noise(settings, self.config.vocab_size)
        if watermark is None:
            return noise
        seed = settings.seed_low, settings.seed_high, settings.step, settings.sample_index
        tosses, skip = coin(*seed, Purpose.WATERMARK_KEY), self.batch.watermark_skip
        for row, request in self.requests.items():
            if skip is None or not skip[self.rows][row]:
                marked = marked_noise(request, watermark, float(tosses[row]), noise.device)
                noise[row] = noise[row] if marked is None else marked
        return noise

    def _under_rejection(self, tokens: Tensor, draft_logits: Tensor) -> Tensor:
        """A request's last row has no draft to test, and keeps its ordinary draw."""
        drafts = self.batch.drafts
        assert drafts is not None and drafts.counts is not None
        requests, width = drafts.tokens.shape
        owners, depths = drafts.owners[self.rows].clamp(0, requests - 1), drafts.depths[self.rows]
        judged = depths < drafts.counts[owners]
        place = owners, depths.clamp(0, width - 1)
        proposal, draft = draft_logits[place][:, : self.config.vocab_size], drafts.tokens[place]
        device = tokens.device
        verdicts = reject_drafts(
            self.levels, proposal.to(device), draft[:, None].to(device), self.settings
        )
        return verdicts.where(judged[:, None].to(device), tokens)
