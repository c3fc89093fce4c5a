"""One chunk from logits to its outcome."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...interface.features import LOGPROBS_MODES
from ...interface.noise import Purpose
from ...interface.rows import RowSettings
from . import constraints, penalties
from .chunk import Chunk
from .history import latest_first, repeat_lengths
from .logprobs import report_logprobs, unfilter_greedy
from .rejection import Proposals, reject_drafts
from .results import Outcome, report_masks
from .scores import race, screen
from .support import keep_support
from .watermark import Marks, find_marks, own_uniforms, race_in_float64

if TYPE_CHECKING:
    from .sampler import PortableSampler


class Pipeline:
    def __init__(self, sampler: PortableSampler, chunk: Chunk) -> None:
        self._sampler, self._config, self._chunk = sampler, sampler.config, chunk
        self._run = sampler._run_step
        self._made: dict[str, Tensor] = {}

    def draw(self, raw: Tensor, proposals: Proposals | None) -> Outcome:
        """`raw` is float32 [rows, vocab_size], and is left unchanged."""
        sampler, config, chunk = self._sampler, self._config, self._chunk
        run, settings = self._run, chunk.settings
        edited, status = run(screen, self._edit(raw), settings)
        kept = keep_support(sampler, edited, chunk)
        scores = self._scores(kept, proposals) if "noise" in chunk.needs.steps else kept
        tokens, logprobs, masks = sampler.pick(scores, chunk), None, None
        if "logprobs" in chunk.needs.steps:
            mode = LOGPROBS_MODES[config.logprobs_mode]
            logits = {"raw": raw, "temperature": edited, "processed": kept}[mode.source]
            if mode.as_vllm and mode.source == "processed":
                logits = run(unfilter_greedy, logits, edited, settings)
            form = config.logprobs_mode, config.max_logprobs, "entropy" in config.features
            logprobs = run(report_logprobs, logits, tokens, status, settings, chunk.options, *form)
        if "masks" in config.features:
            masks = run(report_masks, kept, status, settings, config.mask_width)
        return Outcome(tokens, status, logprobs, masks)

    def _edit(self, logits: Tensor) -> Tensor:
        run, chunk = self._run, self._chunk
        state, settings, options = chunk.state, chunk.settings, chunk.options
        steps = chunk.needs.steps
        if "bias" in steps:
            logits = run(penalties.add_bias, logits, state, options)
        if "penalties" in steps:
            history = None if options.drafts is None else self._history()
            logits = run(penalties.penalise, logits, state, settings, options, history)
        if "dry" in steps:
            history, repeats = self._history(), self._repeats()
            if "dry_sequences" in steps:
                repeats = run(penalties.end_at_breaker_sequences, state, options, history, repeats)
            logits = run(penalties.subtract_dry, logits, state, options, history, repeats)
        if (grammar := chunk.grammar_mask) is None:
            logits = self._ban(logits, stops=True)
        elif "bans" in steps:
            bans = self._ban(run(constraints.nothing_banned, logits), stops=False)
            ban = constraints.ban_with_grammar
            logits = run(ban, logits, bans, grammar, state, settings, options)
        else:
            logits = run(constraints.apply_grammar, self._ban(logits, stops=True), grammar)
        if "thinking" in steps:
            closing = run(constraints.forced_by_budget, state, options, self._history())
            logits = run(constraints.force, logits, closing)
        if options.forced is not None:
            logits = run(constraints.force, logits, options.forced)
        return logits

    def _ban(self, logits: Tensor, stops: bool) -> Tensor:
        run, chunk = self._run, self._chunk
        state, options, steps = chunk.state, chunk.options, chunk.needs.steps
        if "bans" in steps:
            logits = run(constraints.ban_ids, logits, state, chunk.settings, options, stops)
        if most := chunk.needs.sequences:
            logits = run(constraints.ban_sequences, logits, state, options, self._history(), most)
        if "ngrams" in steps:
            logits = run(constraints.ban_ngrams, logits, options, self._history(), self._repeats())
        return logits

    def _scores(self, kept: Tensor, proposals: Proposals | None) -> Tensor:
        sampler, chunk, watermark = self._sampler, self._chunk, self._config.watermark
        run, settings = self._run, chunk.settings
        noise = sampler.noise(chunk)
        if watermark is not None and "watermark" in chunk.needs.steps:
            marked, keys, contexts = self._marks()
            if watermark.prf is None:
                uniforms = sampler.watermark_uniforms(keys, contexts)
            else:  # not as a graph: a user's function need not be one that can be traced
                uniforms = own_uniforms(watermark, keys, contexts, self._config.vocab_size)
            if watermark.float64:
                wide = race_in_float64(kept, uniforms, settings)
                return torch.where(marked, wide, race(kept, noise, settings))
            marks = sampler.watermark_exponentials(uniforms)
            return run(_marked_race, kept, noise, marked, marks, settings)
        scores = run(race, kept, noise, settings)
        if proposals is None:
            return scores
        toss = sampler.coin_for(Purpose.ACCEPT_DRAFT, chunk)
        fresh = sampler.noise_for(Purpose.DRAW_AFTER_REJECTION, chunk)
        return run(reject_drafts, scores, kept, settings, proposals, toss, fresh)

    def _marks(self) -> Marks:
        sampler, chunk, watermark = self._sampler, self._chunk, self._config.watermark
        assert watermark is not None
        scope = watermark.deduplicate_contexts
        return self._run(
            find_marks,
            chunk.settings,
            chunk.options,
            self._history(),
            None if scope == "none" else self._repeats(),
            chunk.watermark_skip,
            None if watermark.alpha is None else sampler.coin_for(Purpose.WATERMARK_KEY, chunk),
            watermark.context_width,
            scope,
        )

    def _history(self) -> Tensor:
        if "history" not in self._made:
            chunk = self._chunk
            assert chunk.state is not None
            stored, width = chunk.state.history, chunk.needs.history
            self._made["history"] = self._run(
                latest_first, stored, chunk.settings, chunk.options, width
            )
        return self._made["history"]

    def _repeats(self) -> Tensor:
        if "repeats" not in self._made:
            most = self._chunk.needs.repeat
            self._made["repeats"] = self._run(repeat_lengths, self._history(), most)
        return self._made["repeats"]


def _marked_race(
    logits: Tensor, noise: Tensor, marked: Tensor, marks: Tensor, settings: RowSettings
) -> Tensor:
    return race(logits, torch.where(marked, marks, noise), settings)
