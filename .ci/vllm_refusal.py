"""Starts a real vLLM on the CPU with a runner that the plugin does not patch, which must stop it.

Usage: python .ci/vllm_refusal.py early-v2 (before vLLM 0.32) or standalone (from 0.34 on).
"""

import os
import sys
import tempfile
from importlib import metadata

from vllm_engine import interpret_triton, save_model

from tokendraw.integrations.vllm import DriftError


def main(runner):
    if runner == "early-v2":
        # vLLM 0.26 allows Triton with no driver if its own version says "cpu", but looks that up
        # under a name that this build does not have.
        version = metadata.version
        metadata.version = lambda name: "0.26.0+cpu" if name == "vllm" else version(name)
    interpret_triton()
    import vllm
    from vllm.platforms import current_platform

    if runner == "early-v2":
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
        due = "vllm.v1.worker.cpu.model_runner.CPUModelRunner: that is the V2 runner"
    else:  # as on a CPU that is not x86
        type(current_platform).uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
        due = "standalone_model_runner.StandaloneCPUModelRunner"
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        try:
            vllm.LLM(folder, enforce_eager=True)
        except DriftError as error:
            assert due in str(error), error
            print(f"passed on vLLM {vllm.__version__}: {error}")
        else:
            sys.exit("the engine started")


if __name__ == "__main__":
    main(sys.argv[1])
