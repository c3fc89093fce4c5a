"""What the doctor foresees, and what stops a worker, for the real source on a made-up platform."""

import sys
from types import SimpleNamespace

import pytest
from engine_sources import copy_of, edit, vllm_source

from tokendraw.cli import main
from tokendraw.integrations.vllm import DriftError, plugin, register
from tokendraw.integrations.vllm.coverage import V1, V2, Source
from tokendraw.integrations.vllm.guard import guard_workers
from tokendraw.integrations.vllm.v1_sampler import sampler_class

PLATFORM = """
class Platform:
    __module__ = {module!r}
    is_unspecified = staticmethod(lambda: False)
    uses_standalone_cpu_model_runner = staticmethod(lambda: {standalone})
current_platform = Platform()
print("INFO a line of vLLM's log", end="")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(release, module="vllm.platforms.cuda", triton=True, standalone=False, **variables):
        source = copy_of(vllm_source(release), tmp_path)
        (source / "__init__.py").write_text("")
        (source / "triton_utils.py").write_text(f"HAS_TRITON = {triton}")
        (source / "platforms.py").write_text(PLATFORM.format(module=module, standalone=standalone))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "vllm", raising=False)
        for name in ("VLLM_PLUGINS", "VLLM_USE_V2_MODEL_RUNNER"):
            monkeypatch.delenv(name, raising=False)
        for name, value in ({"TOKENDRAW_VLLM": "1"} | variables).items():
            monkeypatch.setenv(name, value)
        return source

    return install


def verdict(capsys):
    return main(["doctor", "vllm"]), capsys.readouterr().out.partition("\n")[0]


@pytest.mark.parametrize(
    ("release", "setup", "status", "words"),
    [
        ("0.35.0", {}, 0, "active"),
        ("0.32.0", {}, 0, "active"),
        ("0.35.0", {"TOKENDRAW_VLLM": "0"}, 1, "set TOKENDRAW_VLLM=1"),
        ("0.35.0", {"VLLM_PLUGINS": "other"}, 1, "add tokendraw to that list"),
        ("0.35.0", {"triton": False, "standalone": True}, 1, "StandaloneCPUModelRunner"),
        ("0.35.0", {"triton": False}, 1, "no usable Triton"),
        ("0.35.0", {"module": "tpu_inference.platforms"}, 1, "tpu_inference.platforms.Platform"),
        ("0.35.0", {"triton": "1 / 0"}, 1, "fails to start: ZeroDivisionError"),
        ("0.30.0", {}, 1, "may use the V2 runner"),
        ("0.26.0", {"VLLM_USE_V2_MODEL_RUNNER": "1"}, 1, "set VLLM_USE_V2_MODEL_RUNNER=0"),
        ("0.26.0", {"VLLM_USE_V2_MODEL_RUNNER": "0"}, 0, "active"),
        ("0.26.0", {"triton": False}, 0, "active"),
    ],
)
def test_the_doctor_says_active_only_if_every_likely_runner_is_covered(
    install, capsys, release, setup, status, words
):
    install(release, **setup)
    found, line = verdict(capsys)
    assert (found, words in line) == (status, True), line


@pytest.mark.parametrize(("v2", "status"), [("1", 0), ("0", 2), ("", 2)])
def test_only_drift_in_a_runner_that_may_be_used_holds_up_the_engine(install, capsys, v2, status):
    source = install("0.33.0", VLLM_USE_V2_MODEL_RUNNER=v2)
    edit(source / "v1/sample/sampler.py", "= self.sample(", "= self.draw(")
    assert verdict(capsys)[0] == status


def test_registering_fails_at_once_if_no_runner_is_covered(install):
    source = install("0.35.0")
    edit(source / "v1/worker/gpu/model_runner.py", "self.sampler = Sampler(", "self.sampler = f(")
    plugin._install.cache_clear()
    with pytest.raises(DriftError, match="builds its sampler in another way"):
        register()


def made_in(module, name, *bases):
    return type(name, bases, {"__module__": module})


def start(release, runner_class, sampler=None):
    class Wrapper:
        worker = SimpleNamespace(vllm_config=SimpleNamespace(speculative_config=None))

        def init_device(self):
            self.worker.model_runner = runner_class()

        def initialize_from_config(self, configs):
            self.worker.model_runner.sampler = sampler

    guard_workers(Source(vllm_source(release)), SimpleNamespace(WorkerWrapperBase=Wrapper))
    Wrapper().init_device()
    Wrapper().initialize_from_config([])


V1_CLASS, V2_CLASS = (made_in(runner.module, runner.class_name) for runner in (V1, V2))


@pytest.mark.parametrize(
    ("release", "runner_class", "words"),
    [
        ("0.35.0", made_in("vllm.cpu", "StandaloneCPUModelRunner"), "StandaloneCPUModelRunner"),
        ("0.33.0", made_in("tpu_inference.runner", "TPUModelRunner"), "TPUModelRunner"),
        ("0.30.0", V2_CLASS, "V2 runner, and it is covered from vLLM 0.32 on"),
        ("0.26.0", made_in("vllm.cpu", "CPUModelRunner", V2_CLASS), "CPUModelRunner: .* V2"),
    ],
)
def test_a_worker_with_a_runner_that_is_not_patched_is_stopped(release, runner_class, words):
    with pytest.raises(DriftError, match=words):
        start(release, runner_class)


def test_another_packages_subclass_of_a_runner_must_keep_our_sampler():
    subclass, stock = made_in("vendor", "NPURunner", V1_CLASS), made_in("vendor", "NPUSampler")
    start("0.33.0", subclass, object.__new__(sampler_class(stock)))
    with pytest.raises(DriftError, match=r"vendor\.NPURunner: it samples with vendor\.NPUSampler"):
        start("0.33.0", subclass, stock())
