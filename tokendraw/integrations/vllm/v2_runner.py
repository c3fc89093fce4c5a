"""Patches the V2 runner, as it is imported. It builds its samplers through these names."""

from functools import wraps
from typing import Any

from .v2_rejection import TokendrawRejectionSampler
from .v2_sampler import TokendrawSampler
from .v2_watermark import TokendrawWatermarkSampler


def patch(module: Any) -> None:
    module.Sampler = TokendrawSampler
    module.GPUWatermarkSampler = TokendrawWatermarkSampler
    module.RejectionSampler = TokendrawRejectionSampler
    runner_class = module.GPUModelRunner
    profile_run, dummy_sampler_run = runner_class.profile_run, runner_class._dummy_sampler_run
    sample = runner_class.sample

    @wraps(sample)
    def sample_and_commit(runner: Any, hidden_states: Any, input_batch: Any, *rest: Any) -> Any:
        sampled = sample(runner, hidden_states, input_batch, *rest)
        if isinstance(runner.sampler, TokendrawSampler):
            runner.sampler.commit(input_batch, sampled[0])
        return sampled

    @wraps(profile_run)
    def prepare_and_profile(runner: Any, *args: Any, **kwargs: Any) -> None:
        # Here the memory is counted, and lies outside the pool of weights that sleep discards.
        if isinstance(runner.sampler, TokendrawSampler):
            runner.sampler.prepare()
        profile_run(runner, *args, **kwargs)

    @wraps(dummy_sampler_run)
    def run_both_kinds_of_step(runner: Any, *args: Any, **kwargs: Any) -> None:
        dummy_sampler_run(runner, *args, **kwargs)
        if isinstance(sampler := runner.sampler, TokendrawSampler):
            sampler.always_assisted = True
            try:
                dummy_sampler_run(runner, *args, **kwargs)
            finally:
                sampler.always_assisted = False

    runner_class.sample = sample_and_commit
    runner_class.profile_run = prepare_and_profile
    runner_class._dummy_sampler_run = run_both_kinds_of_step
