"""Checks what a head is made from."""

from numbers import Real

import torch
from torch import Tensor

from ..interface.checks import check_integer, shown
from ..interface.config import LOGITS_DTYPES, SamplerConfig
from ..interface.head import Head, Projection
from ..interface.limits import MAX_ROWS
from ..interface.memory import is_plain
from ..interface.tensors import check_tensor
from ..registry.selection import select_backend
from .head import RoutingHead

_LEAST_FACTOR, _MOST_FACTOR = 1e-6, 1e6


def create_head(
    weight: Tensor,
    config: SamplerConfig,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
    dtype: torch.dtype | None = None,
    screened_rows: int | None = None,
    backend: str | None = None,
) -> Head:
    """A head on the weight's device, which reads `weight` and `bias` where they lie.

    Its logits are `scale * (hidden @ weight.T + bias)`, and under a soft cap
    `soft_cap * tanh(that / soft_cap)`. Their `dtype` is the weight's, or float32 if that is asked
    for. `weight` is [at least vocab_size, width], as in `torch.nn.Linear`.

    `screened_rows` is the largest batch to screen, and 0 keeps no copy of the weight. By default
    the backend screens the batches that gain by it.
    """
    if not isinstance(config, SamplerConfig):
        raise ValueError(f"config must be a SamplerConfig, not {type(config).__name__}")
    _check_weight(weight, config)
    if bias is not None:
        check_tensor("bias", bias, weight.dtype, (len(weight),), weight.device)
        _check_in_place("bias", bias)
    dtype = weight.dtype if dtype is None else dtype
    if dtype not in (weight.dtype, torch.float32):
        raise ValueError(f"dtype={shown(dtype)} must be the weight's or torch.float32")
    if dtype not in config.dtypes:
        raise ValueError(f"the head's logits have dtype {dtype}; the config lists {config.dtypes}")
    projection = Projection(
        weight=weight,
        bias=bias,
        scale=_check_factor("scale", scale),
        soft_cap=None if soft_cap is None else _check_factor("soft_cap", soft_cap),
        dtype=dtype,
    )
    if screened_rows is not None:
        screened_rows = check_integer("screened_rows", screened_rows, 0, MAX_ROWS)
    name = select_backend(weight.device, config, backend=backend).name
    return RoutingHead(projection, config, screened_rows, name)


def _check_weight(weight: Tensor, config: SamplerConfig) -> None:
    if not isinstance(weight, Tensor):
        raise ValueError(f"weight must be a tensor, not {type(weight).__name__}")
    _check_in_place("weight", weight)
    if weight.dtype not in LOGITS_DTYPES:
        raise ValueError(f"weight has dtype {weight.dtype}; give one of {LOGITS_DTYPES}")
    if weight.ndim != 2 or len(weight) < config.vocab_size or not weight.shape[1]:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; it must be [tokens, width], "
            f"with at least vocab_size={config.vocab_size} tokens"
        )


def _check_in_place(name: str, tensor: Tensor) -> None:
    if not is_plain(name, tensor):
        raise ValueError(
            f"{name} is a wrapped, negated or misaligned {type(tensor).__name__}; it must be an "
            f"ordinary tensor. If it is mapped from a file, set {name}.data = {name}.data.clone()"
        )


def _check_factor(name: str, value: float) -> float:
    if not isinstance(value, Real) or not _LEAST_FACTOR <= value <= _MOST_FACTOR:
        raise ValueError(
            f"{name}={shown(value)} must be a number from {_LEAST_FACTOR:g} to {_MOST_FACTOR:g}"
        )
    return float(value)
