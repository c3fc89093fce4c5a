"""Patches vllm-gaudi's runner, as it is imported.

Its rejection sampler stays: that one is greedy, and uses no generator.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .v1_runner import patch_runner
from .v1_sampler import Drawing


def patch(module: Any) -> None:
    patch_runner(module, module.HPUModelRunner)
    _keep_graph_breaks(module.HPUModelRunner)
    _refresh_after_swaps(module.InputBatch)
    _take_settings_by_row(module)


def _keep_graph_breaks(runner_class: Any) -> None:
    """`VLLM_T_COMPILE_FULLGRAPH` forbids them, but the draw compiles its own stages."""
    compile_module = runner_class._compile

    @wraps(compile_module)
    def compile_in_parts(runner: Any, module: Any) -> Any:
        if not isinstance(module, Drawing):
            return compile_module(runner, module)
        options = runner.compile_config.get_compile_args() | {"fullgraph": False}
        return torch.compile(module, **options)  # type: ignore[call-overload]

    runner_class._compile = compile_in_parts


def _refresh_after_swaps(batch_class: Any) -> None:
    """The runner moves decodes ahead of prefills, and leaves their settings on the device."""
    swap, select = batch_class.swap_states, batch_class.make_selective_sampling_metadata

    @wraps(swap)
    def swap_and_note(batch: Any, *args: Any) -> None:
        swap(batch, *args)
        batch.tokendraw_swapped = True

    @wraps(select)
    def refresh_and_select(batch: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(batch).pop("tokendraw_swapped", False):
            batch.refresh_sampling_metadata()
        return select(batch, *args, **kwargs)

    batch_class.swap_states = swap_and_note
    batch_class.make_selective_sampling_metadata = refresh_and_select


def _take_settings_by_row(module: Any) -> None:
    """vLLM's processors go by the place in the whole batch, but the runner samples parts of it."""
    runner_class, build = module.HPUModelRunner, module.build_logitsprocs
    stock = sys.modules[build.__module__]
    prepare, update_states = runner_class._prepare_sampling, runner_class._update_states

    def build_without_ours(*args: Any, **kwargs: Any) -> Any:
        # So that nothing is applied twice, in a release that has them working.
        ours = (stock.MinPLogitsProcessor, stock.LogitBiasLogitsProcessor)
        return stock.LogitsProcessors(p for p in build(*args, **kwargs).all if type(p) not in ours)

    @wraps(update_states)
    def update_and_note(runner: Any, scheduler_output: Any) -> Any:
        runner.tokendraw_scheduled = scheduler_output.num_scheduled_tokens
        return update_states(runner, scheduler_output)

    @wraps(prepare)
    def prepare_by_row(
        runner: Any, batch_changed: bool, request_ids: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if request_ids and getattr(runner, "use_structured_output", False):
            # The logits have the decodes first, as the batch does, and the ids may not.
            request_ids = sorted(request_ids, key=runner.input_batch.req_id_to_index.get)
        rows = runner._generate_req_id_output_token_ids_lst(request_ids, *args, **kwargs)
        requests = [runner.requests[request_id] for request_id, _ in rows]
        params = [request.sampling_params for request in requests]
        _rewrite_allowed_ids(runner.input_batch, requests)
        metadata = prepare(runner, batch_changed, request_ids, *args, **kwargs)

        added = []
        if any(min_p := [p.min_p for p in params]):
            processor = object.__new__(stock.MinPLogitsProcessor)  # with no buffers of its own
            processor.min_p = _upload(min_p, torch.float32, runner.device)[:, None]
            processor.min_p_count = len(min_p)
            added.append(processor)
        if biases := _biases(requests, getattr(runner, "tokendraw_scheduled", {})):
            added.append(_Bias(biases))
        bad_words = {row: p.bad_words_token_ids for row, p in enumerate(params)}
        return replace(
            metadata,
            bad_words_token_ids={row: words for row, words in bad_words.items() if words},
            logitsprocs=stock.LogitsProcessors([*added, *metadata.logitsprocs.all]),
        )

    module.build_logitsprocs = build_without_ours
    runner_class._update_states = update_and_note
    runner_class._prepare_sampling = prepare_by_row


def _rewrite_allowed_ids(batch: Any, requests: Sequence[Any]) -> None:
    """When requests move, the runner loses rows of this mask, or leaves them to other requests."""
    if batch.no_allowed_token_ids:
        return
    for request in requests:
        banned = batch.allowed_token_ids_mask_cpu_tensor[batch.req_id_to_index[request.req_id]]
        allowed = request.sampling_params.allowed_token_ids or []
        banned.fill_(bool(allowed))[allowed] = False


def _biases(requests: Sequence[Any], scheduled: dict[str, int]) -> dict[tuple[int, int], float]:
    """By row and token: `logit_bias`, and -inf for the stop tokens that `min_tokens` holds off."""
    biases: dict[tuple[int, int], float] = {}
    for row, request in enumerate(requests):
        params = request.sampling_params
        biases |= {(row, token): bias for token, bias in (params.logit_bias or {}).items()}
        # From the position, since async scheduling leaves the list of output tokens behind.
        position = request.num_computed_tokens + scheduled.get(request.req_id, 0)
        if params.min_tokens and position - request.num_prompt_tokens < params.min_tokens:
            biases |= {(row, token): -math.inf for token in params.all_stop_token_ids}
    return biases


class _Bias:
    """A logits processor, which the sampler applies before the penalties."""

    def __init__(self, biases: dict[tuple[int, int], float]) -> None:
        self._biases = biases

    def is_argmax_invariant(self) -> bool:
        return False

    @torch.compiler.disable
    def apply(self, logits: Tensor) -> Tensor:
        rows, columns = logits.shape  # with drafts, the runner lists more rows than it samples
        entries = [
            (row * columns + token, bias)
            for (row, token), bias in self._biases.items()
            if row < rows and 0 <= token < columns
        ]
        if not entries:
            return logits
        # Up to a power of two, since each size is a graph. The repeats write the same value.
        entries += entries[:1] * ((1 << (len(entries) - 1).bit_length()) - len(entries))
        places, values = zip(*entries, strict=True)
        index = _upload(places, torch.int64, logits.device)
        bias = _upload(values, logits.dtype, logits.device)
        flat = logits.reshape(-1)
        before = flat.index_select(0, index)
        after = torch.where(bias == -math.inf, bias, before + bias)
        edited = flat.index_copy_(0, index, after).view_as(logits)
        if -math.inf in values:  # a row with nothing else left, as at a grammar's end, may stop
            owners = _upload([place // columns for place in places], torch.int64, logits.device)
            empty = edited.amax(1).index_select(0, owners) == -math.inf
            flat.index_copy_(0, index, torch.where(empty, before, after))
        return edited


def _upload(values: Sequence[float], dtype: torch.dtype, device: Any) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
