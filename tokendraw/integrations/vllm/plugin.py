"""The entry point. vLLM calls it in every process, so it imports nothing of the engine."""

import os
from functools import cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType

from .drift import DriftError, find_drift, installed_source
from .importing import after_import

SWITCH = "TOKENDRAW_VLLM"
_ENTRY_POINT = "tokendraw"

# Each runner's module, and the module and function of ours that patch it.
_RUNNERS = {
    "vllm.v1.worker.gpu.model_runner": (".v2_runner", "patch"),
    "vllm.v1.worker.gpu_model_runner": (".v1_runner", "patch"),
    "vllm_gaudi.v1.worker.hpu_model_runner": (".v1_runner", "patch_gaudi"),
}


def register() -> None:
    """Put tokendraw into whichever runner is imported, if `TOKENDRAW_VLLM` is 1.

    Raises `DriftError`, which stops the engine, if its source is not what the plugin relies on.
    """
    if _switched_on():
        _install()


def why_inactive() -> str | None:
    """Why an engine started in this environment would not use tokendraw, or None if it would."""
    if installed_source("vllm") is None:
        return "vLLM is not installed; run: pip install 'tokendraw[vllm]'"
    if _ENTRY_POINT not in entry_points(group="vllm.general_plugins").names:
        return "vLLM cannot find the plugin; install tokendraw with pip, and not by PYTHONPATH"
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and _ENTRY_POINT not in allowed.split(","):
        return f"VLLM_PLUGINS={allowed!r} leaves it out; add {_ENTRY_POINT} to that list"
    return None if _switched_on() else f"it is switched off; set {SWITCH}=1"


def _switched_on() -> bool:
    value = os.environ.get(SWITCH, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{SWITCH}={value!r} must be 1 or 0")
    return value == "1"


@cache
def _install() -> None:
    if causes := find_drift():
        raise DriftError(
            f"tokendraw does not fit this vLLM: {'; '.join(causes)}. "
            f"Install a version that it was tested with, or unset {SWITCH}"
        )
    for runner, (module, function) in _RUNNERS.items():
        after_import(runner, partial(_patch, module, function))


def _patch(module: str, function: str, runner: ModuleType) -> None:
    getattr(import_module(module, __package__), function)(runner)
