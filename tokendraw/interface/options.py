"""The optional features' settings, looked up for each row, for backends written in torch ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from .batch import Batch
from .config import SamplerConfig
from .rows import RowSettings, row_settings
from .state import Integer, Uses


class RowOptions(NamedTuple):
    """Each field has a row for each row of the batch, or is None if its feature is not in use."""

    slots: Tensor  # int64 [rows], in range
    reals: Tensor | None  # columns as in `Real`
    integers: Tensor | None  # columns as in `Integer`
    logprobs: Tensor | None  # int32 [rows, 1]; -1 for none, as in padding and invalid rows
    named: Tensor | None  # int32 [rows, max_logprob_token_ids]
    forced: Tensor | None  # int64 [rows, 1]; -1 for none
    depths: Tensor | None  # int64 [rows, 1]; in range, as are the drafts
    drafts: Tensor | None  # int64 [rows, width], those of the row's request


def row_options(batch: Batch, config: SamplerConfig) -> tuple[RowSettings, RowOptions]:
    """`row_settings`, with the rows that the features make invalid, and the features' settings."""
    settings = row_settings(batch, config.vocab_size)
    slots = batch.slots.clamp(0, batch.seed.shape[0] - 1)
    invalid = settings.invalid
    reals = integers = logprobs = named = forced = depths = drafts = None
    if batch.state is not None:
        reals = batch.state.reals.index_select(0, slots)
        integers = batch.state.integers.index_select(0, slots)
        keeps_history = integers[:, Integer.USES, None] & int(Uses.HISTORY) != 0
        invalid = invalid | keeps_history & (settings.step > config.max_history)
    if "logprobs" in config.features:
        logprobs = torch.full_like(settings.step, config.max_logprobs)
        if batch.logprobs is not None:
            logprobs = batch.logprobs.index_select(0, slots).view(-1, 1)
        invalid = invalid | (logprobs < -1) | (logprobs > config.max_logprobs)
        named = settings.step.new_full((slots.shape[0], config.max_logprob_token_ids), -1)
        if batch.logprob_token_ids is not None:
            named = batch.logprob_token_ids.index_select(0, slots)
    if batch.forced_tokens is not None:
        forced = batch.forced_tokens.view(-1, 1)
        invalid = invalid | (forced < -1) | (forced >= config.vocab_size)
        forced = forced.clamp(-1, config.vocab_size - 1)
    if batch.drafts is not None:
        requests, width = batch.drafts.tokens.shape
        owners = batch.drafts.owners.clamp(0, requests - 1)
        drafts = batch.drafts.tokens.index_select(0, owners).clamp(0, config.vocab_size - 1)
        depths = torch.minimum(
            batch.drafts.depths.clamp(0, width).view(-1, 1), settings.step.long()
        )
    invalid = invalid & ~settings.padding
    if logprobs is not None:
        logprobs = logprobs.masked_fill(invalid | settings.padding, -1)
    options = RowOptions(slots, reals, integers, logprobs, named, forced, depths, drafts)
    return settings._replace(invalid=invalid), options
