"""Every logit of a head, by torch's matmul. This is their definition."""

import torch
from torch import Tensor

from .head import Projection

_CHUNK = 2**20  # weights that are widened at a time


def project(projection: Projection, hidden: Tensor, out: Tensor) -> Tensor:
    """Fill `out`, [rows, the weight's rows]. Gradients must be off."""
    weight, bias = projection.weight, projection.bias
    if out.dtype == weight.dtype:
        if bias is None:
            torch.mm(hidden, weight.T, out=out)
        else:
            torch.addmm(bias, hidden, weight.T, out=out)
    else:
        _widened_product(hidden, weight, out)
        if bias is not None:
            out.add_(bias)
    if projection.scale != 1:
        out.mul_(projection.scale)
    if (cap := projection.soft_cap) is not None:
        out.mul_(1 / cap).tanh_().mul_(cap)
    return out


def _widened_product(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    if out.is_cuda:  # elsewhere torch has no matmul from 16 bits to 32
        torch.mm(hidden, weight.T, out_dtype=out.dtype, out=out)
        return
    hidden, tokens = hidden.float(), max(1, _CHUNK // weight.shape[1])
    for part, columns in zip(weight.split(tokens), out.split(tokens, 1), strict=True):
        torch.mm(hidden, part.float().T, out=columns)
