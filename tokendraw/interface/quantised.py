"""A head's int8 copy, and the interval that it gives each logit. docs/head.md has the proof.

A token's weights are `mean + columns * (scale * codes + error)`. A hidden state times `columns`
is `step * (whole + rest)`, where `whole` has integers of up to `STEPS`. Then the dot product is
within `radius * reach` of `hidden . mean + scale * step * (whole . codes)`.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .config import SamplerConfig
from .limits import GROUP

MAX_WIDTH = 2**16  # sums of products of int8s fit an int32, and float32 sums err by under 1%
STEPS = 126 * 128  # so that a whole is 128 times one int8, plus another
SIZE_RATIO = 128  # the norm of `scale * codes` is at most this many radii
TINY = 2.0**-40  # the least scale, radius and peak of a hidden state: no bound can underflow
HUGE = 2.0**100  # a slack under this proves that no partial sum overflows
WITNESSES = 4
SWEEP = 1024  # screened calls, in which each token's checksum has its turn
# A screen that keeps giving up is skipped for a while: such a call costs more than the matmul.
MOST_STRIKES = 10  # a failure adds 2 and a success takes 1: a third may fail
SKIPS = 128  # calls between trials, which then cost under 1%

# Each leaves the logits in order, or does not touch them. The others need every logit.
_SCREENED_FEATURES = frozenset(
    {"penalties", "bias", "constraints", "thinking_message", "grammar", "forcing", "dry"}
    | {"dry_sequences", "orders", "speculation", "rejection", "processors"}
)
_CHUNK = 2**22  # weights that are held in float32 at a time


def can_screen(weight: Tensor, config: SamplerConfig) -> bool:
    return weight.shape[1] <= MAX_WIDTH and _SCREENED_FEATURES.issuperset(config.features)


def sum_error(width: int) -> float:
    """The most that a float32 sum of products errs, as a share of the sum of their sizes.

    It holds in any order, and even if each step truncates, as tensor cores do.
    """
    return (width + 16) * 2.0**-23


class QuantisedHead:
    """Contiguous tensors on the weight's device, which `refresh` fills in and never moves.

    Tokens and columns are padded with zero codes to a multiple of `multiple`.

    Attributes:
        codes: int8 [tokens, width].
        scales: float32 [tokens].
        radii: float32 [tokens]. Infinite or NaN for a token that has no bound.
        mean: float32 [width], the mean row.
        columns: float32 [width], each column's scale.
        witnesses: [vocab_size, WITNESSES] in the weight's dtype: the very bits of token t's weights
            in columns `(WITNESSES * t + i) % width`. If one differs, the copy is stale.
        checksums: int32 [vocab_size]: the bits of each of a token's weights as a signed integer,
            times `2 * column + 1`, summed modulo 2^32. The factors are odd, so that any change to
            one weight shows.
    """

    def __init__(self, weight: Tensor, vocab_size: int, multiple: int = GROUP) -> None:
        self._weight, self._vocab_size = weight, vocab_size
        tokens, width = (size + -size % multiple for size in (vocab_size, weight.shape[1]))
        with weight.device, torch.inference_mode(False):
            self.codes = torch.zeros(tokens, width, dtype=torch.int8)
            self.scales, self.radii = torch.zeros(2, tokens, dtype=torch.float32)
            self.mean, self.columns = torch.zeros(2, width, dtype=torch.float32)
            self.witnesses = torch.zeros(vocab_size, WITNESSES, dtype=weight.dtype)
            self.checksums = torch.zeros(vocab_size, dtype=torch.int32)

    def refresh(self) -> None:
        weight = self._weight.detach()[: self._vocab_size]
        width = weight.shape[1]
        chunks = weight.split(max(1, _CHUNK // width))
        mean, columns = _column_statistics(chunks)
        self.mean[:width], self.columns[:width] = mean, columns
        error, mean_norm, start = sum_error(width), vector_norm(mean / columns), 0
        odd = torch.arange(1, 2 * width, 2, dtype=torch.int32, device=weight.device)
        for chunk in chunks:
            rows = slice(start, start := start + len(chunk))
            bits = chunk.view(torch.int32 if chunk.itemsize == 4 else torch.int16)
            self.checksums[rows] = (bits * odd).sum(1, dtype=torch.int32)
            centred = (chunk - mean).div_(columns)
            scale = (centred.abs().amax(1, keepdim=True) / 127).clamp_(min=TINY)
            kept = (centred / scale).round_().nan_to_num_(0, 0, 0)
            self.codes[rows, :width], self.scales[rows] = kept, scale[:, 0]
            size = vector_norm(kept.mul_(scale), dim=1)
            lost = vector_norm(centred.sub_(kept), dim=1)
            rounding = 2 * error * (size + lost + mean_norm)
            radius = torch.maximum(lost, size / SIZE_RATIO) + rounding + TINY
            self.radii[rows] = radius * (1 + 4 * error)  # for the rounding of the norms themselves
        places = torch.arange(self.witnesses.numel(), device=weight.device) % width
        torch.gather(weight, 1, places.view_as(self.witnesses), out=self.witnesses)

    def intervals(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on every float32 dot product, in plain torch ops: the kernels' twin."""
        width, tokens = hidden.shape[1], slice(self._vocab_size)
        scaled = hidden.float() * self.columns[:width]
        step = scaled.abs().amax(1, keepdim=True).clamp(min=TINY) / STEPS
        steps = scaled / step
        whole = steps.round()
        norm, rest = (vector_norm(part, dim=1, keepdim=True) for part in (steps, steps - whole))
        slack = self.radii[tokens] * (step * (norm + SIZE_RATIO * rest + 1))
        products = (whole.double() @ self.codes[tokens, :width].double().T).float()
        shift = (hidden.float() * self.mean[:width]).sum(1, keepdim=True)
        guess, bounded = products * self.scales[tokens] * step + shift, slack < HUGE
        return (guess - slack).where(bounded, -torch.inf), (guess + slack).where(bounded, torch.inf)


def _column_statistics(chunks: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The mean and the spread. The proof holds for any finite values; these make it tight."""
    total, squares = chunks[0].new_zeros(2, chunks[0].shape[1], dtype=torch.float32)
    for chunk in chunks:
        finite = chunk.float().nan_to_num(0, 0, 0)
        total += finite.sum(0)
        squares += finite.square_().sum(0)
    count = sum(map(len, chunks))
    mean = (total / count).nan_to_num(0, 0, 0)
    # A little of the mean is left in, or a constant column would inflate every rounding term.
    variance = (squares / count - mean.square() * (1 - 2**-8)).nan_to_num(0)
    return mean, variance.clamp(TINY**2, TINY**-2).sqrt()
