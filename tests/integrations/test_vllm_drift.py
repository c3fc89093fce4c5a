"""Drift checks, on real source and on edited copies of it.

VLLM_SOURCE and GAUDI_SOURCE name the packages' folders, if they are not installed.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tokendraw.integrations.vllm import find_drift, seams
from tokendraw.integrations.vllm.drift import installed_source

PACKAGES = {"vllm": ("VLLM_SOURCE", seams.VLLM), "vllm_gaudi": ("GAUDI_SOURCE", seams.GAUDI)}
V1_RUNNER, V1_SAMPLER = "v1/worker/gpu_model_runner.py", "v1/sample/sampler.py"
V2_SAMPLER, V2_STATES = "v1/worker/gpu/sample/sampler.py", "v1/worker/gpu/sample/states.py"
HPU_RUNNER = "v1/worker/hpu_model_runner.py"

# fmt: off
EDITS = [
    ("vllm", V1_RUNNER, "self.sampler = Sampler(", "self.sampler = make(", "builds its sampler"),
    ("vllm", V1_RUNNER, "torch.Generator(device=self.device)", "rng()", "get their generator"),
    ("vllm", V1_RUNNER, "get_offset() - 4", "get_offset() - 8", "rewound"),
    ("vllm", V1_SAMPLER, "        # Apply temperature.\n",
     "        logits = apply_xtc(logits)\n", "now uses apply_xtc"),
    ("vllm", V1_SAMPLER, "= self.sample(", "= self.draw(", "called in another way"),
    ("vllm", V2_SAMPLER, "        # Apply min_p in place.\n",
     "        self.sampling_states.apply_typical_p(logits)\n", "now uses apply_typical_p"),
    ("vllm", V2_SAMPLER, "        pos: torch.Tensor,\n", "", "now takes"),
    ("vllm", V2_STATES, "sampling_params.min_p", "sampling_params.top_a", "now uses top_a"),
    ("vllm", V2_STATES, "dtype=torch.int32", "dtype=torch.int64", "other tensors"),
    ("vllm", "v1/watermarking/gpu_sampler.py", "def _sample_random(", "def sample(", "watermark"),
    ("vllm", "v1/worker/gpu/spec_decode/rejection_sampler.py", "def _verify(", "def _check(",
     "_verify is gone"),
    ("vllm_gaudi", "v1/sample/hpu_rejection_sampler.py", "\nrejection_sampler.rejection_sample =",
     "\n# rejection_sampler.rejection_sample =", "would meet a CPU generator"),
    ("vllm_gaudi", "__init__.py", "sample.hpu_rejection_sampler", "sample",
     "would meet a CPU generator"),
    ("vllm_gaudi", HPU_RUNNER, "torch.Generator(device=self.device)", "rng()", "their generator"),
    ("vllm_gaudi", HPU_RUNNER, "from vllm.v1.sample.sampler import", "from .sampler import",
     "builds its sampler"),
]
# fmt: on


def copy_of(package, folder):
    variable, checks = PACKAGES[package]
    source = os.environ.get(variable) or installed_source(package)
    if source is None:
        pytest.skip(f"needs {package}, or its source in {variable}")
    for file in {"__init__.py", *(seam.place.partition(":")[0] for seam in checks)}:
        (folder / package / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(source, file), folder / package / file)
    return folder / package


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def run(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "VLLM_PLUGINS"}
    environment |= {"VLLM_NO_USAGE_STATS": "1"} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_real_source_has_not_drifted(tmp_path, package):
    assert find_drift(**{package: copy_of(package, tmp_path)}) == []


def test_comments_and_layout_are_not_drift(tmp_path):
    source = copy_of("vllm", tmp_path)
    edit(source / V1_RUNNER, "get_offset() - 4", "get_offset(  # a step\n)-4")
    assert find_drift(source) == []


@pytest.mark.parametrize(("package", "file", "old", "new", "cause"), EDITS)
def test_an_edited_seam_is_named(tmp_path, package, file, old, new, cause):
    source = copy_of(package, tmp_path)
    edit(source / file, old, new)
    causes = find_drift(**{package: source})
    assert any(cause in found and file in found for found in causes), causes


needs_vllm = pytest.mark.skipif(installed_source("vllm") is None, reason="needs vLLM")


@needs_vllm
@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        ({"TOKENDRAW_VLLM": "1"}, 0, "active"),
        ({"TOKENDRAW_VLLM": "0"}, 1, "set TOKENDRAW_VLLM=1"),
        ({"TOKENDRAW_VLLM": "1", "VLLM_PLUGINS": "other"}, 1, "add tokendraw to that list"),
    ],
)
def test_the_doctor_says_whether_the_plugin_is_active(variables, status, words):
    done = run("-m", "tokendraw", "doctor", "vllm", **variables)
    assert (done.returncode, words in done.stdout) == (status, True), done


@needs_vllm
def test_vllm_refuses_to_start_on_drift(tmp_path):
    source = copy_of("vllm_gaudi", tmp_path)
    edit(source / "__init__.py", "sample.hpu_rejection_sampler", "sample")
    start = "from vllm import EngineArgs; EngineArgs()"
    done = run("-c", start, TOKENDRAW_VLLM="1", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "DriftError" in done.stderr and "would meet a CPU generator" in done.stderr
