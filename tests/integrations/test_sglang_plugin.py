"""How an installed SGLang loads the plugin and resolves its arguments. `.ci/sglang` runs these."""

import pytest
import transformers

server_args = pytest.importorskip("sglang.srt.server_args")

from sglang.srt.arg_groups.overrides import resolution_result  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402

from tokendraw.cli import main  # noqa: E402
from tokendraw.integrations.seams import Seam  # noqa: E402
from tokendraw.integrations.sglang import DriftError, seams  # noqa: E402


@pytest.fixture
def resolve(tmp_path):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    load_plugins()

    def resolve(*flags):
        given = ["--model-path", str(tmp_path), "--device=cpu", "--attention-backend=triton"]
        (args := server_args.prepare_server_args([*given, *flags])).resolve_once()
        return resolution_result(args, "sampling_backend")

    return resolve


@pytest.mark.parametrize("mode", [[], ["--enable-deterministic-inference"]])
def test_the_choice_outlasts_the_steps_that_force_pytorch(resolve, mode):
    assert resolve("--sampling-backend=tokendraw", *mode) == "tokendraw"
    assert resolve(*mode) == "pytorch"


def test_drift_stops_only_a_server_that_asks_for_tokendraw(resolve, monkeypatch):
    monkeypatch.setattr(seams, "SEAMS", [Seam("sglang/srt/layers/sampler.py:Other", "it moved")])
    assert resolve() == "pytorch"
    with pytest.raises(DriftError, match=r"it moved.*leave out --sampling-backend tokendraw"):
        resolve("--sampling-backend=tokendraw")


@pytest.mark.parametrize("flag", ["--enable-watermark", "--dllm-algorithm=LowConfidence"])
def test_a_mode_that_draws_without_the_sampler_is_refused(resolve, flag):
    with pytest.raises(ValueError, match=f"under {flag.partition('=')[0]}, SGLang draws"):
        resolve("--sampling-backend=tokendraw", flag)


def test_the_doctor_exits_0_unless_the_plugin_is_left_out(monkeypatch, capsys):
    monkeypatch.setenv("SGLANG_PLUGINS", "other")
    assert main(["doctor", "sglang"]) == 1
    assert "add tokendraw to that list" in capsys.readouterr().out
    monkeypatch.setenv("SGLANG_PLUGINS", "other, tokendraw")
    assert main(["doctor", "sglang"]) == 0
