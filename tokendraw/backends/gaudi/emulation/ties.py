"""Settles at random what the device leaves open: the order of ties and of duplicate writes."""

from typing import Any

import torch

from .call import Call

_RANKING = frozenset({"argmax", "argmin", "argsort", "kthvalue", "max", "min", "sort", "topk"})
_SOURCES = {"index_copy": "source", "scatter": "src"}


def run_shuffled(call: Call, generator: torch.Generator) -> Any:
    """Run the operation, on a random order of its elements if that is one that could show."""
    if call.name in _RANKING and not call.arguments.get("stable"):
        return _rank(call, generator)
    if _SOURCES.get(call.name) in call.arguments and call.arguments["index"].ndim:
        return _write(call, generator)
    return call.run()


def _rank(call: Call, generator: torch.Generator) -> Any:
    values, dim = call.arguments["self"], call.arguments.get("dim")
    if values.ndim == 0 or (dim is None and call.name in ("max", "min")):
        return call.run()
    if dim is None and call.name in ("argmax", "argmin"):
        order = torch.randperm(values.numel(), generator=generator)
        shuffled = values.flatten()[order].view(values.shape)
    else:
        dim = -1 if dim is None else dim
        order = torch.randperm(values.shape[dim], generator=generator)
        shuffled = values.index_select(dim, order)
    output = call.run(self=shuffled)
    indices = output[1] if isinstance(output, tuple) else output
    indices.copy_(order.take(indices))
    return output


def _write(call: Call, generator: torch.Generator) -> Any:
    source, dim, index = _SOURCES[call.name], call.arguments["dim"], call.arguments["index"]
    along = dim if call.name == "scatter" else 0
    order = torch.randperm(index.shape[along], generator=generator)
    values = call.arguments[source].index_select(dim, order)
    return call.run(index=index.index_select(along, order), **{source: values})
