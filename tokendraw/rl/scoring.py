"""`score` and `score_hidden`: the logprob of given tokens, as the rollout drew them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..interface.call import outside_graph
from ..interface.checks import check_integer, check_real
from ..interface.masks import SamplingMasks
from ..interface.memory import has_values, is_plain, readable
from ..interface.params import check_setting
from ..interface.scoring import Summary
from .autograd import Score
from .job import Inputs, Options
from .lists import MaskLists
from .scores import Scores
from .shards import own_shard

_MOST_IDS = 1024  # top ones, and named ones
_FACTORS = 1e-6, 1e6  # the range of a logit scale, and of a soft cap


def score(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    masks: SamplingMasks | MaskLists | None = None,
    vocab_size: int | None = None,
    entropy: bool = False,
    rank: bool = False,
    top: int | None = None,
    named: Tensor | Sequence[int] | None = None,
    backend: str | None = None,
) -> Any:
    """The logprob of each of `tokens` [...] under `logits` [..., vocabulary], in float32 or wider.

    It is differentiable in `logits`, and keeps no tensor of their size for the backward pass. A
    negative token is padding and scores 0. A token outside its mask scores -inf. A token past the
    vocabulary, or a bad value in a tensor of temperatures, gives NaN. None of these has a gradient.

    Args:
        temperature: A number, or a tensor that broadcasts to `tokens`. 0 is greedy.
        masks: `SamplingMasks` with a row for each of the flattened `tokens`, or `MaskLists` with a
            list for each of them, or for each that is not padding.
        vocab_size: Columns at or past it are padding. By default that of `SamplingMasks`, or none.
        entropy, rank: Whether to give these too.
        top: How many of the likeliest ids to give too, with their logprobs.
        named: Further ids [..., ids] to score. They broadcast, so [ids] serves every token.
        backend: Forces a backend, as in `create_sampler`.

    Returns:
        A tensor, or `Scores` if any of `entropy`, `rank`, `top` and `named` is given.
    """
    _check_rows("logits", logits, "vocabulary", tokens)
    _check_readable(tokens, logits=logits)
    vocab_size = _vocab_size(vocab_size, masks, logits.shape[-1])
    options = Options(vocab_size, 1.0, None, bool(rank), _top(top), backend, None, 0, vocab_size)
    return _run((logits, None, None), tokens, temperature, masks, named, entropy, top, options)


def score_hidden(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    masks: SamplingMasks | MaskLists | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    vocab_size: int | None = None,
    entropy: bool = False,
    rank: bool = False,
    top: int | None = None,
    named: Tensor | Sequence[int] | None = None,
    backend: str | None = None,
) -> Any:
    """`score(linear(hidden, weight, bias), tokens, ...)`, without ever holding all the logits.

    Under masks it reads only the kept rows of the head. It is differentiable in `hidden`, `weight`
    and `bias`. The other arguments, and the result, are those of `score`.

    Args:
        hidden: [..., width].
        weight: [vocabulary, width]. It may be a `DTensor` that is sharded on the vocabulary.
        bias: [vocabulary].
        logit_scale: Multiplies the logits.
        soft_cap: Then turns each into `soft_cap * tanh(logit / soft_cap)`, before the temperature.
    """
    _check_rows("hidden", hidden, "width", tokens)
    _check_head(hidden, weight, bias)
    vocab_size = _vocab_size(vocab_size, masks, weight.shape[0])
    scale = check_real("logit_scale", logit_scale, *_FACTORS)
    cap = None if soft_cap is None else check_real("soft_cap", soft_cap, *_FACTORS)
    hidden, weight, bias, *shard = own_shard(hidden, weight, bias, vocab_size)
    _check_readable(tokens, hidden=hidden, weight=weight, bias=bias)
    hidden = hidden.flatten(0, -2).to(_product_dtype(hidden, weight))
    options = Options(vocab_size, scale, cap, bool(rank), _top(top), backend, *shard)  # type: ignore[arg-type]
    return _run((hidden, weight, bias), tokens, temperature, masks, named, entropy, top, options)


def _run(
    sources: tuple[Tensor, Tensor | None, Tensor | None],
    tokens: Tensor,
    temperature: float | Tensor,
    masks: SamplingMasks | MaskLists | None,
    named: Tensor | Sequence[int] | None,
    entropy: bool,
    top: int | None,
    options: Options,
) -> Tensor | Scores:
    shape, tokens = tokens.shape, _values("tokens", tokens)
    wanted = _wanted(tokens, named)
    recorded = _mask_tensors(masks, wanted, options.vocab_size, sources[1] is not None)
    inputs = Inputs(*sources, wanted, _temperatures(temperature, tokens), *recorded)
    logprobs, entropies, summary, picks = Score.apply(options, *inputs)
    if not (entropy or options.rank) and top is None and named is None:
        return logprobs.view(shape)
    chosen, count, rank = logprobs[:, 0].clone().view(shape), wanted.shape[1], None
    if options.rank:
        ranked = chosen.isfinite() & (tokens >= 0)
        rank = (summary[:, Summary.AHEAD].view(shape).int() + 1).where(ranked, 0)
    return Scores(
        chosen=chosen,
        entropy=entropies.view(shape) if entropy else None,
        rank=rank,
        top_ids=None if top is None else picks[:, count:].clone().view(*shape, options.top),
        top=None if top is None else logprobs[:, count:].clone().view(*shape, options.top),
        named=None if named is None else logprobs[:, 1:count].clone().view(*shape, count - 1),
    )


def _check_rows(name: str, rows: Tensor, last: str, tokens: Tensor) -> None:
    if not isinstance(rows, Tensor) or rows.ndim < 2 or not rows.is_floating_point():
        raise ValueError(f"{name} must be a floating-point tensor of shape [rows, ..., {last}]")
    if rows.is_nested or (isinstance(tokens, Tensor) and tokens.is_nested):
        raise ValueError(f"{name} or tokens are a nested tensor; pass a dense one")
    _check_ids("tokens", tokens)
    name = "hidden states" if name == "hidden" else name
    if tokens.shape != rows.shape[:-1]:
        raise ValueError(
            f"tokens have shape {list(tokens.shape)}; these {name} need {list(rows.shape[:-1])}"
        )
    if tokens.device != rows.device:
        raise ValueError(f"tokens are on {tokens.device}, but {name} are on {rows.device}")


def _check_ids(name: str, ids: Tensor) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be an int32 or int64 tensor")


def _check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    width = hidden.shape[-1]
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise ValueError("weight must be a floating-point tensor, such as lm_head.weight")
    if weight.ndim != 2 or weight.shape[1] != width or not weight.numel():
        raise ValueError(f"weight has shape {list(weight.shape)}; it must be [vocabulary, {width}]")
    if bias is not None and not (
        isinstance(bias, Tensor) and bias.is_floating_point() and bias.shape == weight.shape[:1]
    ):
        raise ValueError(f"bias must be a floating-point tensor of shape [{weight.shape[0]}]")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")


def _check_readable(tokens: Tensor, **sources: Tensor | None) -> None:
    """Unless a compiler or a planner asks for shapes alone, memory must hold their values."""
    given = {name: x for name, x in {**sources, "tokens": tokens}.items() if x is not None}
    if not torch.compiler.is_compiling() and any(map(has_values, given.values())):
        for name, tensor in given.items():
            is_plain(name, tensor)


def _values(name: str, tensor: Tensor) -> Tensor:
    traced = torch.compiler.is_compiling() or not has_values(tensor)
    return tensor if traced else readable(name, tensor)


def _product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """That of `linear`. The head is converted only where it is read."""
    kind = hidden.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    if hidden.dtype != weight.dtype:
        raise ValueError(
            f"hidden is {hidden.dtype}, but weight is {weight.dtype}; convert one, or use autocast"
        )
    return hidden.dtype


def _vocab_size(given: int | None, masks: object, columns: int) -> int:
    if given is None:
        given = masks.vocab_size if isinstance(masks, SamplingMasks) else columns
    return check_integer("vocab_size", given, 1, columns)


def _top(top: int | None) -> int:
    return 0 if top is None else check_integer("top", top, 0, _MOST_IDS)


def _wanted(tokens: Tensor, named: Tensor | Sequence[int] | None) -> Tensor:
    """A copy, as a sampler may refill the tokens before the backward pass."""
    if named is None:
        return _copy(tokens, torch.int64).view(-1, 1)
    if not isinstance(named, Tensor):
        named = torch.tensor(named, dtype=None if len(named) else torch.int64)
    _check_ids("named", named)
    if named.ndim < 1 or named.shape[-1] > _MOST_IDS:
        raise ValueError(f"named has shape {list(named.shape)}; give up to {_MOST_IDS} ids a token")
    spread = _spread("named", named, (*tokens.shape, named.shape[-1]), tokens)
    return torch.cat([tokens[..., None], spread], -1).long().flatten(0, -2).contiguous()


def _temperatures(temperature: float | Tensor, tokens: Tensor) -> Tensor:
    """float32, one for each of the flattened tokens."""
    if not isinstance(temperature, Tensor):
        value = check_setting("temperature", temperature)
        return torch.full((tokens.numel(),), value, dtype=torch.float32, device=tokens.device)
    if temperature.requires_grad:
        raise ValueError("temperature gets no gradient; to learn one, divide the logits by it")
    spread = _spread("temperature", temperature, tokens.shape, tokens)
    return _copy(spread, torch.float32).flatten()


def _copy(tensor: Tensor, to: torch.dtype | torch.device) -> Tensor:
    return tensor.to(to, copy=True, memory_format=torch.contiguous_format)


def _spread(name: str, tensor: Tensor, shape: tuple[int, ...], tokens: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and has_values(tokens):
        tensor = readable(name, tensor)
    tensor = tensor.to(tokens.device)
    try:
        return tensor.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, "
            f"which does not broadcast to the tokens' {list(tokens.shape)}"
        ) from None


def _mask_tensors(
    masks: SamplingMasks | MaskLists | None, wanted: Tensor, vocab_size: int, with_ids: bool
) -> tuple[Tensor | None, ...]:
    """The last six fields of `Inputs`."""
    device, rows = wanted.device, wanted.shape[0]
    if masks is None:
        return (None,) * 6
    if isinstance(masks, MaskLists):
        if masks._ids is None or masks._ids.device != device:
            compiling = torch.compiler.is_dynamo_compiling()
            masks = outside_graph(masks.to, device) if compiling else masks.to(device)
        return masks._spans, masks._extent, masks._offsets, masks._ids, None, None
    if not isinstance(masks, SamplingMasks):
        raise ValueError(f"masks must be SamplingMasks or MaskLists, not {type(masks).__name__}")
    if (masks.counts.shape[0], masks.vocab_size) != (rows, vocab_size):
        raise ValueError(
            f"masks have {len(masks.counts)} rows and vocab_size={masks.vocab_size}, "
            f"but there are {rows} tokens and vocab_size={vocab_size}"
        )

    def copy(name: str) -> Tensor:  # a sampler may refill them before the backward pass
        tensor = getattr(masks, name)
        if not torch.compiler.is_compiling() and has_values(wanted):
            tensor = readable(f"masks.{name}", tensor)
        return _copy(tensor, device)

    if not with_ids:
        return None, None, None, None, None, copy("packed")
    return None, None, None, copy("token_ids").flatten(), copy("counts"), copy("packed")
