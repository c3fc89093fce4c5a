"""The graphs that are this backend's own. Their shapes follow from the bucket alone."""

from functools import partial

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.drafts import Drafts
from ...interface.noise import Purpose
from ...interface.options import RowOptions, row_options
from ...interface.rows import RowSettings
from ...interface.state import RequestState
from ..portable.extra_filters import keep_typical_p
from ..portable.filters import keep_top_k, keep_top_p
from ..portable.scores import first_highest
from .bisection import bisect
from .noise import noise_keys


def look_up(
    fields: tuple[tuple[str, Tensor], ...],
    drafts: tuple[Tensor, Tensor] | None,
    state: RequestState | None,
    config: SamplerConfig,
) -> tuple[RowSettings, RowOptions]:
    """`fields` are those of a `Batch`. `drafts` has each row's own tokens, and its depth."""
    tentative = None
    if drafts is not None:
        tokens, depths = drafts
        owners = torch.arange(len(depths), device=depths.device)
        tentative = Drafts(tokens=tokens, owners=owners, depths=depths)
    return row_options(Batch(**dict(fields), drafts=tentative, state=state), config)  # type: ignore[arg-type]


def keys_by_purpose(settings: RowSettings) -> tuple[Tensor, ...]:
    """One Philox call serves all purposes, since its cost here is its number of operations."""
    rows, count = len(settings.step), len(Purpose)
    columns = settings.seed_low, settings.seed_high, settings.step, settings.sample_index
    seed_low, seed_high, step, sample_index = (column.repeat(count, 1) for column in columns)
    purposes = torch.arange(count * rows, dtype=torch.int32, device=step.device)[:, None] // rows
    keys = noise_keys(seed_low, seed_high, step, sample_index, purposes)
    return tuple(part.clone() for part in keys.split(rows))


def top_k(logits: Tensor, settings: RowSettings, ranges: Tensor) -> Tensor:
    return keep_top_k(logits, settings, partial(bisect, ranges))


def top_p(logits: Tensor, settings: RowSettings, ranges: Tensor) -> Tensor:
    return keep_top_p(logits, settings, partial(bisect, ranges))


def typical_p(logits: Tensor, settings: RowSettings, reals: Tensor, ranges: Tensor) -> Tensor:
    return keep_typical_p(logits, settings, reals, partial(bisect, ranges))


def pick(scores: Tensor) -> Tensor:
    return first_highest(scores).long()
