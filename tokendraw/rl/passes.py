"""The forward and the backward pass: from summaries to logprobs, and from their gradients back."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from ..interface.errors import BackendError
from ..interface.limits import FLOAT32_MAX
from ..interface.memory import readable
from ..interface.scoring import ScoreOperations, Summary, levels_of
from ..registry.discovery import portable_backend
from ..registry.operations import operations_backend
from .job import Found, Inputs, Options, Slopes, blank
from .shards import check_same_tokens
from .sources import Head, Logits, narrow_limit
from .supports import Supports, scored_rows

_TUNED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def forward(inputs: Inputs, options: Options) -> list[Tensor]:
    """The picks' logprobs, the entropy, and the fields of `Found`."""
    if options.group is not None:
        check_same_tokens(inputs.wanted, options.group)
    found = blank(inputs, options)
    limit = narrow_limit(inputs.source.device, options.vocab_size)
    found.scored.numpy()[:] = scored_rows(inputs, options.vocab_size, limit)
    if len(inputs.wanted):
        _source(inputs, options, found).read()

    # A row that nothing has read is padding, or keeps no token.
    temperatures, picks, named = inputs.temperatures[:, None], found.picks, inputs.wanted.shape[1]
    peak, mass, moment, first, _ = found.summary.split(1, 1)
    greedy, empty, padding = temperatures == 0, mass == 0, picks[:, :1] < 0
    valid = (temperatures >= 0) & (temperatures <= FLOAT32_MAX) & (mass == mass)
    log_mass = mass.log().masked_fill_(greedy | empty, 0).where(valid, math.nan)
    levels = levels_of(found.picked, peak, temperatures, options.scale, options.cap)
    logprobs = torch.sub(levels.masked_fill_(greedy & (picks != first), -math.inf), log_mass)
    entropy = log_mass - (moment / mass).masked_fill_(greedy | empty, 0)
    logprobs[:, :named].masked_fill_(inputs.wanted >= options.vocab_size, math.nan)
    logprobs[:, :named].masked_fill_((inputs.wanted < 0) | padding, 0)
    if options.top:
        nothing = ~logprobs[:, named:].isfinite() | padding
        logprobs[:, named:].masked_fill_(nothing, -math.inf)
        picks[:, named:].masked_fill_(nothing, -1)
    counted = (logprobs != -math.inf) & (picks >= 0) & (picks < options.vocab_size)
    found.picked.masked_fill_(~counted, -math.inf)  # which tells the backward pass to leave it out
    return [logprobs, entropy.masked_fill_(padding, 0)[:, 0], *found]


def backward(
    inputs: Inputs,
    options: Options,
    found: Found,
    upstream: tuple[Tensor, Tensor],
    needed: list[bool],
) -> list[Tensor]:
    """The `needed` ones of the gradients of the source, the head and the bias.

    A logprob is `level - log(mass)`, so its slope in a level is 1 or 0, less p. The entropy's is
    `-p * (level - log(mass) + entropy)`, and the last two terms come to `-moment / mass`.
    """
    if not len(inputs.wanted):
        return [x.new_zeros(x.shape) for x in differentiated(inputs, needed)]
    to_logprobs, to_entropy = upstream
    temperatures, picks = inputs.temperatures[:, None], found.picks
    peak, mass, moment = found.summary[:, : Summary.FIRST].split(1, 1)
    live = (picks[:, :1] >= 0) & (temperatures > 0) & (temperatures <= FLOAT32_MAX) & (mass != 0)
    shares = to_logprobs.where(live & (found.picked != -math.inf), 0).contiguous()
    b = to_entropy[:, None]
    a = shares.sum(1, keepdim=True) - (b * moment / mass).where(b != 0, 0)
    terms = torch.cat([peak, a / mass, b / mass], 1).where(live & ((a != 0) | (b != 0)), 0)
    return _source(inputs, options, found).differentiate(Slopes(terms, shares), needed)


def differentiated(inputs: Inputs, needed: list[bool]) -> list[Tensor]:
    return [x for x, need in zip(inputs[:3], needed, strict=True) if need and x is not None]


def _source(inputs: Inputs, options: Options, found: Found) -> Head | Logits:
    inputs = inputs._replace(
        source=readable("logits" if inputs.head is None else "hidden", inputs.source),
        head=None if inputs.head is None else readable("weight", inputs.head),
        bias=None if inputs.bias is None else readable("bias", inputs.bias),
    )
    kind = Logits if inputs.head is None else Head
    supports = Supports(inputs, found.scored.numpy())
    return kind(_operations(inputs, options.backend), inputs, options, supports, found)


def _operations(inputs: Inputs, name: str | None) -> ScoreOperations:
    scoring = None
    # TOKENDRAW_BACKEND may name the sampler's backend, which need not serve the trainer's device.
    with suppress(*([BackendError] if name is None else [])):
        scoring = operations_backend(inputs.source.device, name).scoring
    if scoring is None or any(x.dtype not in _TUNED_DTYPES for x in inputs[:2] if x is not None):
        scoring = portable_backend().scoring
    assert scoring is not None
    return scoring()
