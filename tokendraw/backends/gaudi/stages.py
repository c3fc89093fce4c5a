"""The graphs of a draw, beside those of the noise. Their shapes follow from the bucket alone."""

from functools import partial

from torch import Tensor

from ...interface.batch import Batch
from ...interface.rows import RowSettings, row_settings
from ..portable.filters import keep_top_k, keep_top_p
from ..portable.scores import first_highest, race
from .bisection import bisect


def look_up(fields: tuple[Tensor, ...], vocab_size: int) -> RowSettings:
    slots, steps, seed, temperature, top_k, top_p, min_p, sample_index = fields
    batch = Batch(
        slots=slots,
        steps=steps,
        seed=seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        sample_index=sample_index,
    )
    return row_settings(batch, vocab_size)


def top_k(logits: Tensor, settings: RowSettings, ranges: Tensor) -> Tensor:
    return keep_top_k(logits, settings, partial(bisect, ranges))


def top_p(logits: Tensor, settings: RowSettings, ranges: Tensor) -> Tensor:
    return keep_top_p(logits, settings, partial(bisect, ranges))


def draw(logits: Tensor, noise: Tensor, settings: RowSettings) -> Tensor:
    return first_highest(race(logits, noise, settings)).long()
