"""Patches vLLM's V1 runner as it is imported, and what vllm-gaudi's has in common with it."""

import sys
from functools import wraps
from typing import Any

import torch

from ...interface.generator import SeededGenerator
from .v1_sampler import sampler_class


def patch(module: Any) -> None:
    from .v1_rejection import TokendrawRejectionSampler  # late: vllm-gaudi outlives its base

    module.RejectionSampler = TokendrawRejectionSampler
    runner_class = module.GPUModelRunner
    patch_runner(module, runner_class)
    sample = runner_class._sample

    @wraps(sample)
    def sample_at_true_positions(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if runner.speculative_config is not None:
            runner.sampler.seq_lens = runner.seq_lens
        return sample(runner, *args, **kwargs)

    runner_class._sample = sample_at_true_positions


def patch_runner(module: Any, runner_class: Any) -> None:
    stock: Any = sys.modules[module.Sampler.__module__]
    if hasattr(stock, "mixed_sample_eligible"):  # a ROCm kernel that would go around `sample`
        stock.mixed_sample_eligible = lambda *args, **kwargs: False
    module.Sampler = sampler_class(module.Sampler)
    initialize, update_states = runner_class.__init__, runner_class._update_states

    @wraps(initialize)
    def initialize_and_warm_up(runner: Any, *args: Any, **kwargs: Any) -> None:
        initialize(runner, *args, **kwargs)
        if not runner.is_pooling_model:
            runner.sampler.drawer.prepare(runner.vllm_config, runner.device)

    @wraps(update_states)
    def update_states_and_steps(runner: Any, scheduler_output: Any) -> Any:
        module.torch = _TORCH_WITH_SEEDED_GENERATORS
        try:
            result = update_states(runner, scheduler_output)
        finally:
            module.torch = torch
        _set_steps(runner, scheduler_output)
        return result

    runner_class.__init__ = initialize_and_warm_up
    runner_class._update_states = update_states_and_steps


def _set_steps(runner: Any, scheduler_output: Any) -> None:
    """Set each generator to the position that this pass may sample.

    That gives back the step of any sample that was discarded, be it after a partial prefill or a
    preemption, whether or not the runner rewinds the generator itself.
    """
    for request_id, scheduled in scheduler_output.num_scheduled_tokens.items():
        request = runner.requests[request_id]
        if request.generator is not None:
            request.generator.step = request.num_computed_tokens + scheduled


class _TorchWithSeededGenerators:
    """The runners call `torch.Generator` inline, with no factory to replace."""

    @staticmethod
    def Generator(device: object = None) -> SeededGenerator:
        return SeededGenerator(0)  # the runner seeds it next

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


_TORCH_WITH_SEEDED_GENERATORS = _TorchWithSeededGenerators()
