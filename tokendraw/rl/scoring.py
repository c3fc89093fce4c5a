"""`tokendraw.score`: the logprob of given tokens, as the rollout drew them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..interface.checks import check_integer
from ..interface.limits import FLOAT32_MAX
from ..interface.masks import SamplingMasks
from ..interface.memory import has_values, is_plain, readable
from ..interface.params import check_setting
from .lists import MaskLists
from .supports import Supports, supports_of

_CHUNK_LOGITS = 2**23  # bounds the float32 temporaries


def score(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    masks: SamplingMasks | MaskLists | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """The logprob of each of `tokens` [...] under `logits` [..., vocabulary], in float32 or wider.

    It is differentiable in `logits`, and keeps no tensor of their size for the backward pass. A
    negative token is padding and scores 0. A token outside its mask scores -inf. A token past the
    vocabulary, or a bad value in a tensor of temperatures, gives NaN. None of these has a gradient.

    Args:
        temperature: A number, or a tensor that broadcasts to `tokens`. 0 is greedy.
        masks: `SamplingMasks` with a row for each of the flattened `tokens`, or `MaskLists` with a
            list for each that is not padding.
        vocab_size: Columns at or past it are padding. By default that of `SamplingMasks`, or none.
    """
    if _have_values(logits, tokens):  # or else a compiler or a planner asks for shapes alone
        is_plain("logits", logits)  # it raises if nothing holds them; a copy would get no gradient
        tokens = readable("tokens", tokens)
        if isinstance(temperature, Tensor) and not temperature.requires_grad:
            temperature = readable("temperature", temperature)
    _check_tensors(logits, tokens)
    if vocab_size is None:
        vocab_size = masks.vocab_size if isinstance(masks, SamplingMasks) else logits.shape[-1]
    vocab_size = check_integer("vocab_size", vocab_size, 1, logits.shape[-1])
    flat = tokens.flatten().long()
    supports = None if masks is None else supports_of(masks, flat, vocab_size)
    scores = _Score.apply(logits, flat, _temperatures(temperature, tokens), supports, vocab_size)
    return scores.view(tokens.shape)


class _Score(torch.autograd.Function):
    """Both passes take a chunk of rows at a time, and the second one recomputes its softmax."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        tokens: Tensor,
        temperatures: Tensor,
        supports: Supports | None,
        vocab_size: int,
    ) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        scores = torch.empty(tokens.shape, dtype=dtype, device=tokens.device)
        inside = tokens.clamp(0, vocab_size - 1)[:, None]
        for rows, chunk in _chunks(logits[..., :vocab_size]):
            levels = _levels(chunk, temperatures[rows, None], supports and supports(rows))
            own = levels.gather(1, inside[rows])[:, 0]
            logprobs = own - levels.exp_().sum(1).log()
            scores[rows] = logprobs.masked_fill(own == -math.inf, -math.inf)
        valid = (tokens < vocab_size) & (temperatures >= 0) & (temperatures <= FLOAT32_MAX)
        scores = scores.masked_fill(~valid, math.nan).masked_fill(tokens < 0, 0)
        has_gradient = valid & (tokens >= 0) & (temperatures > 0) & (scores != -math.inf)
        ctx.save_for_backward(logits, inside, temperatures, has_gradient)
        ctx.supports, ctx.vocab_size = supports, vocab_size
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, inside, temperatures, has_gradient = ctx.saved_tensors
        gradient = logits.new_zeros(len(inside), logits.shape[-1])
        scale = (upstream / temperatures)[:, None]
        for rows, chunk in _chunks(logits[..., : ctx.vocab_size]):
            levels = _levels(chunk, temperatures[rows, None], ctx.supports and ctx.supports(rows))
            part = levels.softmax(1).mul_(-scale[rows]).scatter_add_(1, inside[rows], scale[rows])
            gradient[rows, : ctx.vocab_size] = part.masked_fill_(~has_gradient[rows, None], 0)
        return gradient.view(logits.shape), None, None, None, None


def _chunks(logits: Tensor, start: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Views of the rows in turn. Flattening would copy a slice such as `logits[:, :-1]`."""
    if logits.ndim > 2:
        rows_each = math.prod(logits.shape[1:-1])
        for index, part in enumerate(logits):
            yield from _chunks(part, start + index * rows_each)
        return
    size = max(1, _CHUNK_LOGITS // logits.shape[1])
    for first in range(0, len(logits), size):
        chunk = logits[first : first + size]
        yield slice(start + first, start + first + len(chunk)), chunk


def _levels(logits: Tensor, temperatures: Tensor, kept: Tensor | None) -> Tensor:
    """A new tensor of `(logit - max) / T`, with infinities and greedy rows as in sampling."""
    values = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
    if kept is not None:
        values.masked_fill_(~kept, -math.inf)
    peak, first = values.max(1, keepdim=True)
    at_peak = values == peak
    level = torch.zeros_like(peak).masked_fill(peak == -math.inf, -math.inf)
    tied = level.masked_fill(temperatures == 0, -math.inf)
    values.sub_(peak).div_(temperatures)
    torch.where(at_peak, tied, values, out=values)
    return values.scatter_(1, first, level)


def _have_values(*tensors: object) -> bool:
    if torch.compiler.is_compiling() or not all(isinstance(each, Tensor) for each in tensors):
        return False
    return any(map(has_values, tensors))  # type: ignore[arg-type]


def _check_tensors(logits: Tensor, tokens: Tensor) -> None:
    if not isinstance(logits, Tensor) or logits.ndim < 2 or not logits.is_floating_point():
        raise ValueError("logits must be a floating-point tensor of shape [rows, ..., vocabulary]")
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
        raise ValueError("tokens must be an int32 or int64 tensor")
    if tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"tokens have shape {list(tokens.shape)}; these logits need {list(logits.shape[:-1])}"
        )
    if tokens.device != logits.device:
        raise ValueError(f"tokens are on {tokens.device}, but logits are on {logits.device}")


def _temperatures(temperature: float | Tensor, tokens: Tensor) -> Tensor:
    """float32, one for each of the flattened tokens."""
    if not isinstance(temperature, Tensor):
        value = check_setting("temperature", temperature)
        return torch.full((tokens.numel(),), value, dtype=torch.float32, device=tokens.device)
    if temperature.requires_grad:
        raise ValueError("temperature gets no gradient; to learn one, divide the logits by it")
    try:
        spread = temperature.expand(tokens.shape)
    except RuntimeError:
        raise ValueError(
            f"temperature has shape {list(temperature.shape)}, "
            f"which does not broadcast to the tokens' {list(tokens.shape)}"
        ) from None
    return spread.to(tokens.device, torch.float32).flatten()
