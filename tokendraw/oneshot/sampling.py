"""`tokendraw.sample`: logits to tokens with nothing to set up."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface.call import check_logits, check_logits_dtype, outside_graph
from ..interface.checks import check_integer, listed
from ..interface.limits import MAX_ROWS, MAX_VOCAB_SIZE
from ..interface.result import SampleResult
from .features import OPTIONS, prepare_features
from .in_graph import sample_in_graph
from .kits import plain_config, take
from .row_tensors import batch_fields, column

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
    rows, columns = logits.shape
    if rows > MAX_ROWS:
        raise ValueError(f"logits have {rows} rows, more than the limit of {MAX_ROWS}")
    if vocab_size is not None:
        vocab_size = check_integer("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
    if seed is not None and isinstance(seed, Iterator):  # it is read twice
        seed = listed("seed", seed, "seeds")
    if options:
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
        column("seed", seed, rows, logits.device)  # a seed that is not valid is told first
        raise ValueError(
            "seed needs a step, or a loop would reuse its noise; "
            "pass step=<the count of tokens before this one>"
        )
    settings = {
        "seed": seed,
        "step": 0 if step is None and not options else step,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "sample_index": sample_index,
    }
    if not options and torch.compiler.is_compiling():
        return sample_in_graph(logits, settings, vocab_size, backend, check)
    return _sample(logits, rows, vocab_size or columns, settings, options, backend, check)


def _has_seed(seed: Integers) -> bool:
    if seed is None:
        return False
    return not isinstance(seed, Sequence) or any(value is not None for value in seed)


def _sample(
    logits: Tensor,
    rows: int,
    vocab_size: int,
    settings: dict[str, Any],
    options: dict[str, Any],
    backend: str | None,
    check: bool,
) -> SampleResult:
    if torch.compiler.is_dynamo_compiling():
        return outside_graph(_sample, logits, rows, vocab_size, settings, options, backend, check)
    if options:
        kit, batch = prepare_features(logits, vocab_size, settings, options, backend)
    else:
        kit = take(logits, rows, plain_config(vocab_size, rows, logits.dtype), backend)
        if not rows:
            batch_fields(settings, rows, logits.device)  # for its checks
            return SampleResult.empty(0, logits.device)
        batch = kit.batch(rows, settings)
    result = kit.sampler.sample(logits.detach() if logits.requires_grad else logits, batch)
    kit.is_free = True
    # Quicker than `check`, which first asks whether the statuses can be read; a new result's can.
    if check and (result.status.item() if rows == 1 else any(result.status.tolist())):
        result.check()
    return result
