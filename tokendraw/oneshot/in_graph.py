"""`tokendraw.sample` inside a compiled graph, as an operator that hides the backend."""

from typing import Any

import torch
from torch import Tensor

from ..interface.batch import OPTIONAL_SETTINGS, Batch
from ..interface.result import SampleResult
from ..registry.selection import create_sampler
from .kits import plain_config
from .row_tensors import batch_fields


def sample_in_graph(
    logits: Tensor,
    settings: dict[str, Any],
    vocab_size: int | None,
    backend: str | None,
    check: bool,
) -> SampleResult:
    fields = batch_fields(settings, logits.shape[0], logits.device)
    tensors = [fields.get(name) for name in ("seed", "steps", *OPTIONAL_SETTINGS)]
    tokens, status = _draw(logits.detach(), *tensors, vocab_size, backend, check)
    return SampleResult(tokens=tokens, status=status)


@torch.library.custom_op("tokendraw::draw", mutates_args=())
def _draw(
    logits: Tensor,
    seed: Tensor,
    steps: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    sample_index: Tensor | None,
    vocab_size: int | None,
    backend: str | None,
    check: bool,
) -> tuple[Tensor, Tensor]:
    rows, columns = logits.shape
    config = plain_config(vocab_size or columns, rows, logits.dtype)
    # Nothing is kept: even before it captures, the compiler has us allocate from a graph's pool.
    sampler = create_sampler(logits.device, config, backend=backend)
    if not rows:
        result = SampleResult.empty(0, logits.device)
    else:
        batch = Batch(
            slots=torch.arange(rows, device=logits.device),
            steps=steps,
            seed=seed,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            sample_index=sample_index,
        )
        result = sampler.sample(logits, batch)
    if check:
        result.check()
    return result.tokens, result.status


@_draw.register_fake
def _draw_shapes(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    result = SampleResult.empty(logits.shape[0], logits.device)
    return result.tokens, result.status
