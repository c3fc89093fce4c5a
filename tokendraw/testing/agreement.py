"""Compares a backend's tokens with the reference's, and measures each difference."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import Batch, SamplerConfig, SampleResult
from ..backends.reference import contract
from ..backends.reference.sampler import ReferenceSampler
from ..interface.limits import TOP_P_MARGIN
from ..interface.rows import RowSettings, row_settings

NEAR_TIE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    """A row whose token is not the reference's.

    Attributes:
        gap: The least rounding error, in a score or between a mass and its limit, that would
            make `token` the winner. It is infinite where no rounding could: for a greedy or
            failed row, a token at -inf or one beyond top-k.
    """

    row: int
    token: int
    expected: int
    gap: float

    @property
    def near_tie(self) -> bool:
        """Whether the contract excuses it."""
        return self.gap <= NEAR_TIE


def reference_result(logits: Tensor, batch: Batch, vocab_size: int) -> SampleResult:
    """What the reference draws, on the logits' device."""
    config = SamplerConfig(
        vocab_size=vocab_size, max_requests=len(batch.seed), max_rows=len(logits)
    )
    return ReferenceSampler(logits.device, config).sample(logits, batch)


def disagreements(
    logits: Tensor,
    batch: Batch,
    vocab_size: int,
    tokens: Tensor,
    reference: SampleResult | None = None,
) -> list[Disagreement]:
    """The rows in which `tokens` differ from the reference's, which is run unless it is given.

    The reference runs on the logits' device, and only the rows that differ go to the host.
    """
    reference = reference or reference_result(logits, batch, vocab_size)
    tokens = tokens.to(logits.device)
    settings = row_settings(batch, vocab_size)
    found = []
    for row in (tokens != reference.tokens).nonzero()[:, 0].tolist():
        token = int(tokens[row])
        own = RowSettings(*(column[row : row + 1].cpu() for column in settings))
        drawn = not (reference.status[row] or own.padding or own.temperature == 0)
        gap = math.inf
        if drawn and 0 <= token < vocab_size:
            gap = _gap(logits[row : row + 1, :vocab_size].detach().cpu(), own, token)
        expected = int(reference.tokens[row])
        found.append(Disagreement(row=row, token=token, expected=expected, gap=gap))
    return found


def _gap(logits: Tensor, settings: RowSettings, token: int) -> float:
    """The support is a prefix of one order, so try each length that would include `token`."""
    levels, order = (ranked[0] for ranked in contract.ranked_levels(logits, settings))
    scores = levels - contract.noise(settings, logits.shape[1])[0, order].log()
    rank = int((order == token).nonzero())
    levels = levels[: min(int(settings.top_k), int((levels > -math.inf).sum()))]
    if rank >= len(levels):
        return math.inf
    deficits = scores.cummax(0).values - scores[rank]

    min_p_errors = _cut_errors(-levels, -float(settings.min_p.double().log()))
    top_p = float(settings.top_p)
    # A token that rounding moves across min-p also changes the total that top-p divides by.
    lengths = {*(min_p_errors <= NEAR_TIE).nonzero()[:, 0].tolist()}
    lengths |= {int(min_p_errors.argmin()), rank}
    gap = math.inf
    for last in (last for last in lengths if last >= rank):
        mass = levels[: last + 1].exp()
        ahead = (mass.cumsum(0) - mass) / mass.sum()
        top_p_errors = _cut_errors(ahead, math.inf if top_p == 1 else top_p * TOP_P_MARGIN)
        error = torch.maximum(top_p_errors, deficits[: last + 1])[rank:].min()
        gap = min(gap, max(float(error), float(min_p_errors[last])))
    return gap


def _cut_errors(rising: Tensor, limit: float) -> Tensor:
    """For each index, how far `limit` must move for it to be the last one under the limit."""
    errors = (rising - limit).clamp(min=0)
    errors[:-1] = torch.maximum(errors[:-1], limit - rising[1:])
    return errors
