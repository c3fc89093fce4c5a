"""The forward and the backward pass, on ordinary tensors."""

import math
import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface.backend import Backend
from ..interface.errors import BackendError
from ..interface.memory import readable
from ..interface.scoring import ScoreOperations
from ..registry.discovery import list_backends, portable_backend
from ..registry.operations import operations_backend
from ..registry.selection import FORCING_VARIABLE
from .job import Found, Inputs, Options, Upstream, blank
from .shards import check_same_tokens
from .sources import Head, Logits
from .supports import Supports, scored_rows

_TUNED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_chosen: dict[object, tuple[tuple[Backend, ...], Backend]] = {}


class Plan(NamedTuple):
    """Who computes, and by which route. Making it can take the host as long as a pass's kernels."""

    operations: ScoreOperations
    supports: Supports


def forward(inputs: Inputs, options: Options) -> tuple[list[Tensor], Plan | None]:
    """The picks' logprobs, the entropy, and the fields of `Found`; and a plan that may be kept."""
    if options.group is not None:
        check_same_tokens(inputs.wanted, options.group)
    scored = scored_rows(inputs, options.vocab_size)
    if not len(scored):
        return blank(inputs, options), None
    plan = _plan(inputs, options, scored)
    reading, kept_logits = _source(inputs, options, plan).read()
    shaping = inputs.temperatures, options.scale, options.cap
    logprobs, entropy = plan.operations.finish(reading, *shaping, options.vocab_size)
    if options.top:
        top, ids = logprobs[:, -options.top :], reading.picks[:, -options.top :]
        nothing = ~top.isfinite() | (ids < 0) | (inputs.wanted[:, :1] < 0)
        top.masked_fill_(nothing, -math.inf)
        ids.masked_fill_(nothing, -1)
    found = [logprobs, entropy, *reading, torch.from_numpy(scored), kept_logits]
    return found, plan if inputs.packed is None else None  # checkpointing must be able to free bits


def backward(
    inputs: Inputs,
    options: Options,
    found: Found,
    upstream: Upstream,
    needed: list[bool],
    plan: Plan | None,
) -> list[Tensor]:
    """The `needed` ones of the gradients of the source, the head and the bias."""
    if not found.scored.shape[0]:
        return [x.new_zeros(x.shape) for x in differentiated(inputs, needed)]
    plan = plan or _plan(inputs, options, found.scored.numpy())
    return _source(inputs, options, plan).differentiate(found, upstream, needed)


def differentiated(inputs: Inputs, needed: list[bool]) -> list[Tensor]:
    return [x for x, need in zip(inputs[:3], needed, strict=True) if need and x is not None]


def _plan(inputs: Inputs, options: Options, scored: np.ndarray) -> Plan:
    return Plan(_operations(inputs, options.backend), Supports(inputs, scored, options.vocab_size))


def _source(inputs: Inputs, options: Options, plan: Plan) -> Head | Logits:
    inputs = inputs._replace(
        source=readable("logits" if inputs.head is None else "hidden", inputs.source),
        head=None if inputs.head is None else readable("weight", inputs.head),
        bias=None if inputs.bias is None else readable("bias", inputs.bias),
    )
    kind = Logits if inputs.head is None else Head
    return kind(plan.operations, inputs, options, plan.supports)


def _operations(inputs: Inputs, name: str | None) -> ScoreOperations:
    backend = _backend(inputs.source.device, name)
    tuned = all(x.dtype in _TUNED_DTYPES for x in inputs[:2] if x is not None)
    scoring = (backend.scoring if tuned else None) or portable_backend().scoring
    assert scoring is not None
    return scoring()


def _backend(device: torch.device, name: str | None) -> Backend:
    """Probing a GPU takes the host long, so a choice stands until the registry changes."""
    key, listed = (device, name, os.environ.get(FORCING_VARIABLE)), list_backends()
    if key not in _chosen or _chosen[key][0] is not listed:
        try:
            _chosen[key] = listed, operations_backend(device, name)
        except BackendError:
            if name is not None:
                raise
            # TOKENDRAW_BACKEND names the sampler's backend, which need not serve this device.
            _chosen[key] = listed, portable_backend()
    return _chosen[key][1]
