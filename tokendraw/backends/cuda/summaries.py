"""The format of the group summaries, which the scan hands to the routes; and its twin in torch.

Each is a float32 for every 64 ids. A row's run of them is padded to a multiple of 16.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...interface.limits import GROUP


class Summaries(NamedTuple):
    """Of one view of the logits, [rows, groups]. A scan stores only those that a row needs.

    With `level = log2(e) * (x - maximum) / T`, and over a group's tokens:
    """

    maxima: Tensor  # the exact highest logit, or NaN; a mere upper bound would draw wrong tokens
    masses: Tensor  # the sum of 2^level; 64, as a bound, where the maximum is not finite
    moments: Tensor  # the sum of 2^level * level; 0 there
    finite: Tensor  # how many are above -inf
    sums: Tensor  # of their `x - maximum`
    squares: Tensor  # and of its square


# For each view, the part of the workspace that holds each summary.
VIEWS = {
    # Edited logits, at the temperature that the first filter sees.
    "draw": {name: name for name in Summaries._fields},
    # The logits that logprobs are of. Unless they are raw and edits apply, see the draw's maxima.
    "report": {"maxima": "raw_maxima", "masses": "report_masses", "moments": "report_moments"},
    # A draft's logits, at a temperature of 1. A group that is all -inf has a mass of 0.
    "draft": {"maxima": "draft_maxima", "masses": "draft_masses"},
}


def summarise(logits: Tensor, temperature: Tensor | float = 1.0) -> Summaries:
    """What the scan stores for these logits, worked out in float64."""
    padded = F.pad(logits.double(), (0, -logits.shape[1] % GROUP), value=-math.inf)
    x = padded.unflatten(1, (-1, GROUP))
    maxima, finite = x.amax(2), x > -math.inf
    distances = (x - maxima[:, :, None]).where(finite, 0.0)
    levels = distances / torch.as_tensor(temperature).to(x).view(-1, 1, 1) / math.log(2)
    weights = levels.exp2() * finite
    exact = Summaries(
        maxima,
        weights.sum(2).where(maxima.isfinite(), GROUP),
        (weights * levels).sum(2).where(maxima.isfinite(), 0.0),
        finite.sum(2),
        distances.sum(2),
        distances.square().sum(2),
    )
    return Summaries._make(summary.float() for summary in exact)
