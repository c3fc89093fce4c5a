"""Foresees which runners an engine could choose here. The model and its options settle the rest."""

import os

from ..loading import ask
from .coverage import GAUDI, V1, V2, Source

_QUESTION = """
from vllm.platforms import current_platform as platform
from vllm.triton_utils import HAS_TRITON
name = type(platform).__module__ + "." + type(platform).__qualname__
standalone = getattr(platform, "uses_standalone_cpu_model_runner", None)
may_use_v2 = HAS_TRITON or platform.is_unspecified()
answer = name, bool(standalone and standalone()), may_use_v2
"""


def why_refused(source: Source) -> str | None:
    """Why an engine's runner would or might be refused, or None if each choice is covered."""
    answer, error = ask(_QUESTION)
    if error:
        return f"vLLM fails to start: {error}"
    platform, standalone, may_use_v2 = answer

    if platform.startswith("vllm_gaudi."):
        runners = [GAUDI]
    elif not platform.startswith("vllm.platforms."):
        return f"the platform {platform} is not covered, and a runner of its own is refused"
    elif standalone:
        return "this CPU has no Triton, so vLLM uses StandaloneCPUModelRunner, which is refused"
    elif V1 not in source.runners:
        if not may_use_v2:
            return "vLLM finds no usable Triton here, and its runner needs one"
        runners = [V2]
    elif forced := os.environ.get("VLLM_USE_V2_MODEL_RUNNER", "").strip():
        runners = [V1 if forced == "0" else V2]
    else:
        runners = [V2, V1] if may_use_v2 else [V1]

    for runner in runners:
        if reason := source.refusal(runner):
            other = V1 if runner is V2 else V2
            if runner is not GAUDI and other in source.runners and not source.faults(other):
                reason += f"; set VLLM_USE_V2_MODEL_RUNNER={int(other is V2)}"
            verb = "will" if len(runners) == 1 else "may"
            return f"vLLM {verb} use the {runner.name} runner, which is refused: {reason}"
    return None
