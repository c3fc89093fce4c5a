"""`tokendraw.sample`: logits to tokens with nothing to set up."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.batch import OPTIONAL_SETTINGS, Batch
from ..interface.call import check_logits, check_logits_dtype
from ..interface.checks import check_integer, listed
from ..interface.config import SamplerConfig
from ..interface.limits import MAX_ROWS, MAX_VOCAB_SIZE
from ..interface.result import SampleResult
from ..registry.selection import create_sampler
from .row_tensors import column
from .temporary_table import OPTIONS, sample_with_features

Reals = float | Sequence[float | None] | np.ndarray | Tensor | None
Integers = int | Sequence[int | None] | np.ndarray | Tensor | None


def sample(
    logits: Tensor,
    *,
    temperature: Reals = None,
    top_k: Integers = None,
    top_p: Reals = None,
    min_p: Reals = None,
    seed: Integers = None,
    step: Integers = None,
    sample_index: Integers = None,
    vocab_size: int | None = None,
    backend: str | None = None,
    check: bool = True,
    **options: Any,
) -> SampleResult:
    """Draw one token for each row of `logits` [rows, vocabulary], on their device.

    Each setting is a scalar or one value a row, with the meaning and the default that it has in
    `SamplingParams`. A scalar seed is that seed for every row.

    Args:
        step: The count of tokens before the one being drawn, prompt included. A seed needs it.
        vocab_size: Columns at or past it are padding. By default there is none.
        backend: Forces a backend, as in `create_sampler`.
        check: Wait for the device, and raise `SamplingError` if a row failed.
        options: The optional features, which are read on the host. Any other field of
            `SamplingParams`; `prompt_ids` and `output_ids`, which stand in for `step`;
            `grammar_mask`, `forced_tokens` and `watermark_skip` as in `Batch`; `order`,
            `logprobs_mode` and `watermark` as in `SamplerConfig`; `mask_width`, to get masks;
            and `entropy=True`.

    Raises:
        ValueError: A setting is out of range, or a shape, dtype or device is wrong.
        BackendError: No backend, or not the forced one, is available.
    """
    check_logits(logits)
    check_logits_dtype(logits)
    rows, device = logits.shape[0], logits.device
    if rows > MAX_ROWS:
        raise ValueError(f"logits have {rows} rows, more than the limit of {MAX_ROWS}")
    if vocab_size is not None:
        vocab_size = check_integer("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
    if isinstance(seed, Iterator):  # it is read twice
        seed = listed("seed", seed, "seeds")
    seeds = column("seed", seed, rows, device)

    def optional(name: str, value: Reals) -> Tensor | None:
        return None if value is None else column(name, value, rows, device)

    settings = (  # in the order of OPTIONAL_SETTINGS
        optional("temperature", temperature),
        optional("top_k", top_k),
        optional("top_p", top_p),
        optional("min_p", min_p),
        optional("sample_index", sample_index),
    )
    for name in options:
        if name not in OPTIONS:
            raise TypeError(f"sample() got an unexpected keyword argument {name!r}")
    options = {name: value for name, value in options.items() if value is not None}
    if (
        step is None
        and _has_seed(seed)
        and "prompt_ids" not in options
        and "output_ids" not in options
    ):
        raise ValueError(
            "seed needs a step, or a loop would reuse its noise; "
            "pass step=<the count of tokens before this one>"
        )
    if options:
        given = zip(("steps", *OPTIONAL_SETTINGS), (optional("step", step), *settings), strict=True)
        columns = {"seed": seeds} | {name: value for name, value in given if value is not None}
        result = sample_with_features(
            logits, vocab_size or logits.shape[1], columns, options, backend
        )
        return result.check() if check else result
    steps = column("step", 0 if step is None else step, rows, device)
    # The operator hides the backend from the compiler; eager calls skip its dispatch cost.
    draw = _draw_operator if torch.compiler.is_compiling() else _draw
    tokens, status = draw(logits.detach(), seeds, steps, *settings, vocab_size, backend, check)
    return SampleResult(tokens=tokens, status=status)


def _has_seed(seed: Integers) -> bool:
    if isinstance(seed, Sequence):
        return any(value is not None for value in seed)
    return seed is not None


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
    config = SamplerConfig(
        vocab_size=vocab_size or columns, max_requests=max(rows, 1), dtypes=(logits.dtype,)
    )
    # A sampler for each call: no scratch memory is shared among threads, streams or graphs.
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


_draw_operator = torch.library.custom_op("tokendraw::draw", _draw, mutates_args=())


@_draw_operator.register_fake
def _draw_shapes(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    result = SampleResult.empty(logits.shape[0], logits.device)
    return result.tokens, result.status
