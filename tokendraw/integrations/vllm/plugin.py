"""The entry point. vLLM calls it in every process, so it imports nothing of the engine."""

import os
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from ..importing import after_import
from ..loading import why_not_loaded
from ..seams import DriftError, installed_source
from .coverage import Runner, Source
from .forecast import why_refused
from .guard import guard_workers
from .switches import SWITCH, is_on


def register() -> None:
    """Put tokendraw into whichever runner is imported, if `TOKENDRAW_VLLM` is 1.

    `DriftError` stops the engine: here, if the plugin covers none of the runners that it might
    use, and otherwise as a worker starts, if that has a runner which the plugin does not cover.
    """
    if is_on(SWITCH):
        _install()


def why_inactive() -> str | None:
    """Why an engine started in this environment would not use tokendraw, or None if it would.

    If nothing else stands in the way, it asks vLLM for its platform, in another process.
    """
    if installed_source("vllm") is None:
        if find_spec("habana_frameworks"):  # vLLM's wheel would replace Intel's torch
            return "vLLM is not installed; build it as vllm-gaudi's instructions say"
        return "vLLM is not installed; run: pip install 'tokendraw[vllm]'"
    allowed = os.environ["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in os.environ else None
    if reason := why_not_loaded("vLLM", "vllm.general_plugins", "VLLM_PLUGINS", allowed):
        return reason
    if not is_on(SWITCH):
        return f"it is switched off; set {SWITCH}=1"
    source = Source()
    return _why_unfit(source) or why_refused(source)


def _why_unfit(source: Source) -> str | None:
    candidates = source.candidates()
    if not (candidates and all(map(source.faults, candidates))):
        return None
    return (
        f"tokendraw does not fit this vLLM: {'; '.join(source.drift())}. "
        f"Install a version that it was tested with, or unset {SWITCH}"
    )


@cache
def _install() -> None:
    source = Source()
    if reason := _why_unfit(source):
        raise DriftError(reason)
    for runner in source.runners:
        after_import(runner.module, partial(_patch, source, runner))
    after_import("vllm.v1.worker.worker_base", partial(guard_workers, source))


def _patch(source: Source, runner: Runner, module: ModuleType) -> None:
    if not source.faults(runner):  # a worker may import a runner that it does not use
        import_module(f".{runner.patcher}", __package__).patch(module)
