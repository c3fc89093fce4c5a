"""With `TOKENDRAW_VLLM_SCREEN=1`, the V2 runner's logits are left to a head."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..deferring import computed, defer, pending
from ..screening import deferring, is_deferring
from ..seams import check_seams
from . import v2_seams
from .coverage import V2, Runner, Source
from .drawing import logger
from .switches import SCREEN_SWITCH

_UNQUANTISED = ("UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")
_TOLERANCE = 2**-5  # of the largest logit: a few roundings to bfloat16


def admit_worker(source: Source, runner: Runner, worker: Any) -> None:
    """Refuse what is known before the model loads, and hear of each change to the weights."""
    config = worker.vllm_config
    if runner is not V2:
        _refuse(f"that needs the V2 runner, and this is {runner.name}")
    if faults := check_seams(v2_seams.SCREEN, source.folders):
        _refuse("; ".join(faults))
    if config.parallel_config.tensor_parallel_size > 1:
        _refuse("it is split by tensor parallelism")
    if config.lora_config is not None:
        _refuse("LoRA may change it")
    # A head notices a dense update for itself, but vLLM also sends sparse ones.
    for name in v2_seams.WEIGHT_UPDATES:
        setattr(worker, name, partial(_update_weights, worker, getattr(worker, name)))


def prepare_head(runner: Any, hidden: Tensor) -> None:
    """Make the head, unless that has been done. `hidden` is any of the model's hidden states."""
    if runner.sampler.screened_rows is None:
        runner.sampler.screened_rows = _make_head(runner, hidden)


def _make_head(runner: Any, hidden: Tensor) -> int:
    from vllm import envs

    model, sampler = runner.model, runner.sampler
    if envs.VLLM_BATCH_INVARIANT:
        _refuse("VLLM_BATCH_INVARIANT asks for one order of summing in every batch")
    if sampler.step is None or sampler.compute_nans or sampler.return_sampling_mask:
        _refuse("each step needs every logit, to be assisted, to count NaNs or for sampling masks")
    if getattr(runner, "masked_token_ids", None) is not None:
        _refuse("vLLM writes masked_token_ids into the logits at each step")
    for module in model.modules():
        if hasattr(type(module), "_apply_head"):
            module._apply_head = partial(_apply_head, model, module)
    with deferring(model):
        logits = model.compute_logits(torch.arange(hidden.shape[1]).sin()[None].to(hidden))
    if (trace := pending(logits)) is None or trace.scale_and_cap() is None:
        _refuse("this model's logits are not an unquantised matmul, with a scale or a soft cap")
    if (head := sampler.step.find_head(logits)) is None:
        logger.warning("%s=1 has no effect: the backend does not screen this head", SCREEN_SWITCH)
        return 0
    head.warmup()
    due = computed(logits)
    error = (head.logits(trace.hidden)[:, : due.shape[1]] - due).abs().max()
    if error > _TOLERANCE * due.abs().max():  # such as from a weight that vLLM has packed
        _refuse("vLLM's logits are not the product with its weight")
    logger.info("tokendraw screens the head in steps of up to %d rows", head.screened_rows)
    return int(head.screened_rows)


def _apply_head(model: Any, processor: Any, layer: Any, hidden: Tensor, bias: Any) -> Tensor:
    compute = partial(type(processor)._apply_head, processor, layer, hidden, bias)
    if not is_deferring(model) or type(layer.quant_method).__name__ not in _UNQUANTISED:
        return compute()
    return defer(layer.weight, bias, hidden, processor.head_dtype or hidden.dtype, compute)


def _update_weights(worker: Any, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if step := getattr(worker.model_runner.sampler, "step", None):
        step.head.expire()
    return update(*args, **kwargs)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"tokendraw cannot screen the head: {reason}; unset {SCREEN_SWITCH}")
