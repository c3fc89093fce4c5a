"""Patches the V2 runner, as it is imported. It builds its samplers through these names."""

from functools import wraps
from typing import Any

from ..screening import deferring
from .switches import SCREEN_SWITCH, is_on
from .v2_head import prepare_head
from .v2_rejection import TokendrawRejectionSampler
from .v2_sampler import TokendrawSampler
from .v2_watermark import TokendrawWatermarkSampler


def patch(module: Any) -> None:
    module.Sampler = TokendrawSampler
    module.GPUWatermarkSampler = TokendrawWatermarkSampler
    module.RejectionSampler = TokendrawRejectionSampler
    runner_class = module.GPUModelRunner
    profile_run, dummy_sampler_run = runner_class.profile_run, runner_class._dummy_sampler_run
    sample, screens = runner_class.sample, is_on(SCREEN_SWITCH)

    @wraps(sample)
    def sample_and_commit(runner: Any, hidden_states: Any, input_batch: Any, *rest: Any) -> Any:
        ours, deferred = isinstance(runner.sampler, TokendrawSampler), None
        if screens and ours:
            prepare_head(runner, hidden_states)  # an eager engine on the CPU is never profiled
            # The rest is a grammar, which vLLM writes into the logits.
            if not any(rest) and runner.sampler.may_screen(input_batch):
                deferred = runner.model
        with deferring(deferred):
            sampled = sample(runner, hidden_states, input_batch, *rest)
        if ours:
            runner.sampler.commit(input_batch, sampled[0])
        return sampled

    @wraps(profile_run)
    def prepare_and_profile(runner: Any, *args: Any, **kwargs: Any) -> None:
        # Here the memory is counted, and lies outside the pool of weights that sleep discards.
        if isinstance(runner.sampler, TokendrawSampler):
            runner.sampler.prepare()
        profile_run(runner, *args, **kwargs)

    @wraps(dummy_sampler_run)
    def run_both_kinds_of_step(runner: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> None:
        dummy_sampler_run(runner, hidden_states, *args, **kwargs)
        if isinstance(sampler := runner.sampler, TokendrawSampler):
            if screens:
                prepare_head(runner, hidden_states)
            sampler.always_assisted = True
            try:
                dummy_sampler_run(runner, hidden_states, *args, **kwargs)
            finally:
                sampler.always_assisted = False

    runner_class.sample = sample_and_commit
    runner_class.profile_run = prepare_and_profile
    runner_class._dummy_sampler_run = run_both_kinds_of_step
