"""Joins the passes to autograd. To a compiler each is one opaque operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..interface.memory import has_values, readable
from . import passes
from .job import Found, Inputs, Options, Upstream, blank

_OPTIONS = (
    "SymInt vocab_size, float scale, float? cap, bool rank, SymInt top, str? backend, str? group, "
    "SymInt first_id, SymInt shard_size"
)
_INPUTS = len(Inputs._fields)


def _forward(inputs: list[Any], *options: Any) -> list[Tensor]:
    """An operator's result may not be one of its inputs, as the picks can be."""
    logprobs, entropy, summary, picks, *rest = passes.forward(Inputs(*inputs), Options(*options))[0]
    return [logprobs, entropy, summary, picks.clone(), *rest]


def _backward(
    tensors: list[Any], needed: list[bool], *options: Any, plan: passes.Plan | None = None
) -> list[Tensor]:
    inputs, found = Inputs(*tensors[:_INPUTS]), Found(*tensors[_INPUTS:-2])
    to_logprobs, to_entropy = (
        x if x is None else readable("a gradient", x).contiguous() for x in tensors[-2:]
    )
    upstream = Upstream(
        torch.zeros_like(found.picked) if to_logprobs is None else to_logprobs, to_entropy
    )
    return passes.backward(inputs, Options(*options), found, upstream, needed, plan)


_forward_operator = torch.library.custom_op(
    "tokendraw::score",
    _forward,
    mutates_args=(),
    schema=f"(Tensor?[] inputs, {_OPTIONS}) -> Tensor[]",
)
_backward_operator = torch.library.custom_op(
    "tokendraw::score_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor?[] tensors, bool[] needed, {_OPTIONS}) -> Tensor[]",
)


@_forward_operator.register_fake
def _forward_shapes(inputs: list[Any], *options: Any) -> list[Tensor]:
    return blank(Inputs(*inputs), Options(*options))


@_backward_operator.register_fake
def _backward_shapes(tensors: list[Any], needed: list[bool], *options: Any) -> list[Tensor]:
    sources = passes.differentiated(Inputs(*tensors[:_INPUTS]), needed)
    return [x.new_empty(x.shape) for x in sources]


class Score(torch.autograd.Function):
    """From `Options` and the fields of `Inputs` to logprobs, entropy, the summary and the picks."""

    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.plan = None
        if _is_traced(inputs[0]):
            found = _forward_operator(list(inputs), *options)
        else:
            found, ctx.plan = passes.forward(Inputs(*inputs), options)
            ctx.set_materialize_grads(False)
        ctx.options = options
        ctx.save_for_backward(*inputs, *found[2:])
        ctx.mark_non_differentiable(found[2], found[3])
        return found[0], found[1], found[2], found[3]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, list(ctx.needs_input_grad[1:4])
        run = _backward_operator if _is_traced(saved[0]) else partial(_backward, plan=ctx.plan)
        found = iter(run([*saved, *upstream[:2]], needed, *ctx.options))
        return None, *[next(found) if need else None for need in needed], *[None] * (_INPUTS - 3)


def _is_traced(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or not has_values(tensor)
