"""One whole sampling step of the V2 runner, from the model's own logits to its outputs."""

from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor

from ... import Batch, Drafts, Head, SamplerConfig, SampleResult, SamplingMasks, create_sampler
from ..deferring import computed
from ..screening import MOST_ROWS, KeptHead
from .v2_kernels import Launcher, accept_drafts, lay_out_rows, list_logprobs
from .v2_requests import Needs

_PLAIN_SETTINGS = ("seed", "temperature", "top_k", "top_p", "min_p")
_Record = TypeVar("_Record")


class Outputs(NamedTuple):
    """New tensors, as vLLM copies them on another stream while the next step runs."""

    sampled: Tensor  # int64 [requests, 1 + drafts]
    num_sampled: Tensor  # int32 [requests], as is the next
    num_rejected: Tensor
    logprobs: tuple[Tensor, Tensor, Tensor] | None  # ids, scores and ranks, by row
    masks: SamplingMasks | None


class Step:
    """Holds two samplers, as a batch with no edit and no report has a leaner kernel."""

    def __init__(self, config: SamplerConfig, settings: Batch) -> None:
        self._config, self._settings, self._device = config, settings, settings.slots.device
        self._samplers = [
            create_sampler(self._device, own)
            for own in (replace(config, features=(), logprobs_mode="raw"), config)
        ]
        for sampler in self._samplers:
            sampler.warmup()
        self.head = KeptHead()
        self._head_config = replace(self._samplers[0].config, max_rows=MOST_ROWS)
        drafts = config.max_drafts if "speculation" in config.features else 0
        self._widths = drafts, triton.next_power_of_2(drafts + 1)
        self._layout = settings.slots.new_zeros(4, config.max_rows)
        self._drafts = settings.slots.new_zeros(config.max_requests, config.max_drafts)
        self._no_flags = torch.zeros(1, dtype=torch.bool, device=self._device)
        self._result = SampleResult.empty(config.max_rows, self._device, config)
        self._views = lru_cache(maxsize=None)(self._make_views)  # checking them takes longer
        self._lay_out, self._accept = Launcher(lay_out_rows), Launcher(accept_drafts)
        self._list_logprobs = Launcher(list_logprobs)
        self._logprobs(self._views(1, True)[1], 0)  # not every release warms up with logprobs

    def fits(self, logits: Tensor) -> bool:
        """A model may give other logits than its config says."""
        return logits.shape[1] == self._config.vocab_size and logits.dtype in self._config.dtypes

    def find_head(self, logits: Tensor) -> Head | None:
        return self.head.find(logits, self._head_config) if self.fits(logits) else None

    def __call__(
        self,
        logits: Tensor,
        input_batch: Any,
        prefill_lens: Tensor,
        needs: Needs,
        verifies: bool,
        invalid_drafts: Tensor | None,
    ) -> Outputs:
        config, rows, requests = self._config, logits.shape[0], input_batch.num_reqs
        # The casts cost nothing in serving. vLLM's dummy batches have other dtypes.
        layout, starts = self._layout, input_batch.cu_num_logits.int()
        self._lay_out(
            requests, input_batch.idx_mapping.long(), starts, input_batch.seq_lens.int(),
            prefill_lens.int(), int(input_batch.has_prefill),
            input_batch.input_ids.int(), input_batch.logits_indices.long(),
            self._no_flags if invalid_drafts is None else invalid_drafts.bool(),
            int(invalid_drafts is not None),
            layout, self._drafts, config.max_rows, *self._widths,
        )  # fmt: skip
        featured = needs.featured or self._result.masks is not None
        batch, result = self._views(rows, featured)
        logits = computed(logits) if featured else logits  # its config has logprobs
        sampler = self._samplers[featured]
        self.head.sample(sampler, logits, batch, out=result, config=self._head_config)

        width = self._widths[0] + 1 if verifies else 1
        sampled = layout.new_empty(requests, width)
        num_sampled, num_rejected = starts.new_empty(requests), starts.new_empty(requests)
        self._accept(
            requests, starts, layout, self._drafts, result.tokens,
            sampled, width, num_sampled, num_rejected, *self._widths,
        )  # fmt: skip
        logprobs = self._logprobs(result, needs.logprobs) if needs.logprobs >= 0 else None
        return Outputs(sampled, num_sampled, num_rejected, logprobs, result.masks)

    def _logprobs(self, result: SampleResult, width: int) -> tuple[Tensor, Tensor, Tensor]:
        config, found, rows = self._config, result.logprobs, result.tokens.shape[0]
        assert found is not None
        ids, ranks = self._layout.new_empty(rows, 1 + width), self._layout.new_empty(rows)
        scores = found.chosen.new_empty(rows, 1 + width)
        self._list_logprobs(
            rows, self._layout, result.tokens, found.chosen, found.rank, found.top_ids, found.top,
            self._settings.logprob_token_ids, found.named, ids, scores, ranks, width,
            config.vocab_size, config.max_logprobs, config.max_logprob_token_ids,
        )  # fmt: skip
        return ids, scores, ranks

    def _make_views(self, rows: int, featured: bool) -> tuple[Batch, SampleResult]:
        slots, steps, owners, depths = self._layout[:, :rows]
        result = _first_rows(self._result, rows)
        settings = {name: getattr(self._settings, name) for name in _PLAIN_SETTINGS}
        if not featured:
            result = replace(result, logprobs=None)
            return Batch(slots=slots, steps=steps, **settings), result
        for name in ("logprobs", "logprob_token_ids", "state"):
            settings[name] = getattr(self._settings, name)
        if self._widths[0]:
            settings["drafts"] = Drafts(tokens=self._drafts, owners=owners, depths=depths)
        return Batch(slots=slots, steps=steps, **settings), result


def _first_rows(record: _Record, rows: int) -> _Record:
    """A result, or a part of one, that views the first rows of another."""
    parts = {field.name: getattr(record, field.name) for field in fields(record)}  # type: ignore[arg-type]
    for name, part in parts.items():
        if isinstance(part, Tensor):
            parts[name] = part[:rows]
        elif name in ("logprobs", "masks") and part is not None:
            parts[name] = _first_rows(part, rows)
    return type(record)(**parts)


def masks_by_slot(
    masks: SamplingMasks, widest: int, first_rows: Tensor, num_sampled: Tensor, slots: int
) -> tuple[Tensor, Tensor, Tensor]:
    """New ids, bitmasks and counts, with `slots` rows for each request and count 0 if unused."""
    ids = masks.token_ids[:, :widest]
    if slots == 1:
        return ids.clone(), masks.packed.clone(), masks.counts.clone()
    depth = torch.arange(slots, device=first_rows.device)
    rows = (first_rows[:, None] + depth).clamp_(max=len(ids) - 1).view(-1)
    used = (depth < num_sampled[:, None]).view(-1)
    return ids[rows], masks.packed[rows], masks.counts[rows] * used
