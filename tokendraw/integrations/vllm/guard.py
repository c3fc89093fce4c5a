"""Stops a worker whose runner would draw without tokendraw."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from ..seams import DriftError
from .coverage import Source
from .switches import SCREEN_SWITCH, SWITCH, is_on


def guard_workers(source: Source, module: Any) -> None:
    """Every executor starts its workers through this class, on every platform."""
    wrapper = module.WorkerWrapperBase
    wrapper.init_device = _then(wrapper.init_device, partial(_check_runner, source))
    wrapper.initialize_from_config = _then(wrapper.initialize_from_config, _check_sampler)


def _then(method: Callable[..., Any], check: Callable[[Any], None]) -> Callable[..., Any]:
    @wraps(method)
    def checked(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(wrapper, *args, **kwargs)
        check(wrapper.worker)
        return result

    return checked


def _check_runner(source: Source, worker: Any) -> None:
    """Before the model loads."""
    kind = type(getattr(worker, "model_runner", None) or worker)
    lineage = [_name(base) for base in kind.__mro__]
    for runner in source.runners:
        if f"{runner.module}.{runner.class_name}" in lineage:
            if reason := source.refusal(runner):
                raise _refusal(kind, f"that is the {runner.name} runner, and {reason}")
            drafts = worker.vllm_config.speculative_config is not None
            if drafts and (reason := source.draft_refusal(runner)):
                raise _refusal(kind, f"speculative decoding is on, and {reason}")
            if is_on(SCREEN_SWITCH):
                from .v2_head import admit_worker

                admit_worker(source, runner, worker)
            return
    raise _refusal(kind, "it has a sampler of its own")


def _check_sampler(worker: Any) -> None:
    """Once the sampler is built. Another package's subclass of a runner may have replaced it."""
    kind, sampler = type(worker.model_runner), getattr(worker.model_runner, "sampler", None)
    if sampler is None or _package(kind) in ("vllm", "vllm_gaudi"):
        return
    sampler = getattr(sampler, "_orig_mod", sampler)  # inside torch.compile's wrapper
    if "tokendraw" not in map(_package, type(sampler).__mro__):
        raise _refusal(kind, f"it samples with {_name(type(sampler))}")


def _refusal(kind: type, reason: str) -> DriftError:
    return DriftError(
        f"tokendraw does not cover {_name(kind)}: {reason}. `tokendraw doctor vllm` lists the "
        f"runners that it covers; unset {SWITCH} to let vLLM draw"
    )


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
