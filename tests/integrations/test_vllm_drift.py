"""Drift checks, on real source and on edited copies of it."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
from engine_sources import RELEASES, SGLANG, copy_of, edit, gaudi_source, vllm_source

from tokendraw.cli import main
from tokendraw.integrations.seams import check_seams
from tokendraw.integrations.vllm import find_drift, v2_seams

V1_RUNNER, V1_SAMPLER = "v1/worker/gpu_model_runner.py", "v1/sample/sampler.py"
V2_SAMPLER, V2_STATES = "v1/worker/gpu/sample/sampler.py", "v1/worker/gpu/sample/states.py"
HPU_RUNNER, HPU_VERIFIER = "v1/worker/hpu_model_runner.py", "v1/sample/hpu_rejection_sampler.py"

# fmt: off
V1_EDITS = [
    (V1_RUNNER, "self.sampler = Sampler(", "self.sampler = make(", "builds its sampler"),
    (V1_RUNNER, "torch.Generator(device=self.device)", "rng()", "get their generator"),
    (V1_RUNNER, "get_offset() - 4", "get_offset() - 48", "rewound"),
    (V1_SAMPLER, "        # Apply temperature.\n", "        logits = apply_xtc(logits)\n", "skip"),
    (V1_SAMPLER, "= self.sample(", "= self.draw(", "called in another way"),
    ("v1/worker/worker_base.py", "self.worker.init_device()", "start()", "cannot be checked"),
]
V2_EDITS = [
    (V2_SAMPLER, "        # Apply min_p in place.\n", "        self.typical_p(logits)\n", ""),
    (V2_SAMPLER, "        pos: torch.Tensor,\n", "", ""),
    (V2_SAMPLER, ".masks_logits(req_idx)", ".masks_logits(req_idx) or self.xtc(req_idx)", ""),
    (V2_STATES, "sampling_params.min_p", "sampling_params.top_a", ""),
    ("v1/worker/gpu/sample/penalties.py", "-= freq_penalty", "+= freq_penalty", "an edit"),
    ("v1/worker/gpu/sample/logprob.py", "(logits >= x)", "(logits > x)", "logprobs or masks"),
    ("v1/worker/gpu/model_runner.py", "all_token_ids=new_req", "ids=new_req", "tokens arrive"),
]
GAUDI_EDITS = [
    (HPU_VERIFIER, "\nrejection_sampler.rejection_sample =", "\nunused =", "a CPU generator"),
    ("__init__.py", "sample.hpu_rejection_sampler", "sample", "a CPU generator"),
    (HPU_RUNNER, "torch.Generator(device=self.device)", "rng()", "their generator"),
    (HPU_RUNNER, "from vllm.v1.sample.sampler import", "from .sampler import", "builds its"),
    (HPU_RUNNER, "logits_decode + logits_prompt", "logits_prompt + logits_decode", "laid out"),
]
# fmt: on


def doctor(capsys, *arguments):
    """The exit status, and what is said of each runner."""
    status = main(["doctor", "vllm", *map(str, arguments)])
    return status, dict(re.findall(r"^- ([\w-]+): ([^:\n]+)", capsys.readouterr().out, re.M))


def test_ci_gets_every_release_that_is_tested():
    script = runpy.run_path(Path(__file__).parents[2] / ".ci" / "engine_sources.py")
    assert script["RELEASES"] == {"vllm": tuple(RELEASES), "sglang": SGLANG}


@pytest.mark.parametrize("release", RELEASES)
def test_the_doctor_accepts_each_release_and_lists_its_runners(capsys, release):
    assert find_drift(vllm_source(release)) == []
    status, runners = doctor(capsys, "--source", vllm_source(release))
    assert status != 2 and runners == RELEASES[release]


@pytest.mark.parametrize("release", ["0.32.0", "0.33.0", "0.34.0", "0.35.0"])
def test_the_screens_seams_hold(release):
    assert check_seams(v2_seams.SCREEN, {"vllm": vllm_source(release)}) == []


def test_comments_and_layout_are_not_drift(tmp_path):
    source = copy_of(vllm_source("0.33.0"), tmp_path)
    edit(source / V1_RUNNER, "get_offset() - 4", "get_offset(  # a step\n)-4")
    edit(source / V1_SAMPLER, "# Apply temperature.", "")
    assert find_drift(source) == []


@pytest.mark.parametrize(
    ("release", "file", "old", "new", "cause"),
    [("0.33.0", *row) for row in V1_EDITS] + [("0.35.0", *row) for row in V2_EDITS],
)
def test_an_edited_seam_is_named(tmp_path, release, file, old, new, cause):
    source = copy_of(vllm_source(release), tmp_path)
    edit(source / file, old, new)
    causes = find_drift(source)
    assert any(cause in found and file in found for found in causes), causes


def test_a_new_runner_with_a_sampler_of_its_own_is_listed_as_refused(tmp_path, capsys):
    source = copy_of(vllm_source("0.35.0"), tmp_path)
    runner = "class NPURunner:\n    def load_model(self):\n        self.sampler = NPUSampler()\n"
    (source / "v1/worker/npu_model_runner.py").write_text(runner)
    assert doctor(capsys, "--source", source)[1]["NPURunner"] == "refused"


@pytest.mark.parametrize("release", ["0.26.0", "0.30.0", "0.33.0"])
def test_the_doctor_accepts_vllm_gaudi(capsys, release):
    sources = "--source", vllm_source(release), "--gaudi-source", gaudi_source()
    status, runners = doctor(capsys, *sources)
    assert status != 2 and runners["vllm-gaudi"] == "covered"


def test_under_vllm_gaudi_only_the_code_that_it_uses_can_drift(tmp_path):
    source = copy_of(vllm_source("0.33.0"), tmp_path)
    for file, old, new, _ in (V1_EDITS[0], V2_EDITS[0]):
        edit(source / file, old, new)
    assert find_drift(source, gaudi_source()) == []
    edit(source / V1_SAMPLER, "= self.sample(", "= self.draw(")
    assert find_drift(source, gaudi_source())


@pytest.mark.parametrize(("file", "old", "new", "cause"), GAUDI_EDITS)
def test_an_edited_seam_of_vllm_gaudi_is_named(tmp_path, file, old, new, cause):
    source = copy_of(gaudi_source(), tmp_path)
    edit(source / file, old, new)
    causes = find_drift(vllm_source("0.26.0"), source)
    assert any(cause in found and file in found for found in causes), causes


def test_vllm_gaudi_is_checked_against_its_own_copy_of_the_sampler(tmp_path):
    vllm, gaudi = vllm_source("0.35.0"), copy_of(gaudi_source(), tmp_path)
    assert any("Sampler.sample is gone" in cause for cause in find_drift(vllm, gaudi))
    vendored = shutil.copytree(vllm_source("0.33.0") / "v1/sample", gaudi / "v1/_vendored/sample")
    edit(gaudi / HPU_RUNNER, "from vllm.v1.sample.", "from vllm_gaudi.v1._vendored.sample.")
    assert find_drift(vllm, gaudi) == []
    edit(vendored / "sampler.py", "= self.sample(", "= self.draw(")
    (cause,) = find_drift(vllm, gaudi)
    assert "vllm_gaudi/v1/_vendored/sample/sampler.py" in cause


def test_a_verifier_that_draws_for_itself_rules_out_drafts_alone(tmp_path, capsys):
    gaudi = copy_of(gaudi_source(), tmp_path)
    edit(gaudi / HPU_VERIFIER, "assert sampling_metadata.all_greedy", "assert True")
    status, runners = doctor(capsys, "--source", vllm_source("0.26.0"), "--gaudi-source", gaudi)
    assert status != 2
    assert runners["vllm-gaudi"] == "covered, but refused with speculative decoding"
