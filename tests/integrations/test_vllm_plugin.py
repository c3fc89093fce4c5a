"""The parts of the plugin that need no vLLM."""

import importlib
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import tokendraw
from tokendraw.cli import main
from tokendraw.integrations.importing import after_import
from tokendraw.integrations.vllm import find_drift, register
from tokendraw.integrations.vllm.drawing import Drawer, check_rejection_method, processed_logits


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_the_doctor_exits_1_without_vllm(capsys):
    assert main(["doctor", "vllm"]) == 1
    assert "vLLM is not installed" in capsys.readouterr().out


def test_the_doctor_exits_2_and_names_the_files_that_a_source_lacks(tmp_path, capsys):
    (tmp_path / "__init__.py").touch()
    assert main(["doctor", "vllm", "--source", str(tmp_path)]) == 2
    assert "vllm/v1/sample/sampler.py:Sampler.sample is gone" in capsys.readouterr().out
    assert any("CPU generator" in cause for cause in find_drift(vllm_gaudi=tmp_path))


def test_the_doctor_refuses_a_folder_that_is_no_package(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "vllm", "--source", str(tmp_path)])
    assert "is not a package's folder" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["", "0"])
def test_the_plugin_does_nothing_until_it_is_switched_on(monkeypatch, value):
    monkeypatch.setenv("TOKENDRAW_VLLM", value)
    finders = list(sys.meta_path)
    register()
    assert sys.meta_path == finders


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_VLLM", "yes")
    with pytest.raises(ValueError, match="TOKENDRAW_VLLM='yes' must be 1 or 0"):
        register()


def test_a_module_is_patched_as_its_import_ends_or_at_once_if_it_is_loaded(tmp_path, monkeypatch):
    (tmp_path / "late_runner.py").write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    after_import("late_runner", lambda module: seen.append(module.VALUE))
    assert seen == [] and "late_runner" not in sys.modules
    importlib.import_module("late_runner").VALUE = 2
    after_import("late_runner", lambda module: seen.append(module.VALUE))
    del sys.modules["late_runner"]
    assert seen == [1, 2]


def test_the_drawer_grows_and_reports_logits_as_vllm_does():
    drawer = Drawer(masks=True)
    for rows, dtype in ((1, torch.float32), (2, torch.bfloat16)):
        logits = torch.tensor([[1.0, 4.0, 2.0, 9.0]], dtype=dtype).repeat(rows, 1)  # 9 is padding
        batch = tokendraw.Batch(
            slots=torch.arange(rows),
            steps=torch.arange(rows),
            seed=torch.tensor([1, 2]),
            temperature=torch.tensor([0.5, 0.0]),
            top_k=torch.tensor([2, 2], dtype=torch.int32),
        )
        due = [[-torch.inf, 8.0, 4.0, -torch.inf], [1.0, 4.0, 2.0, -torch.inf]][:rows]
        assert processed_logits(logits, batch, drawer.draw(logits, batch, 3)).tolist() == due


@pytest.mark.parametrize("method", ["fly", "synthetic"])
def test_a_method_that_accepts_other_tokens_than_the_drawn_one_is_refused(method):
    check_rejection_method(SimpleNamespace(rejection_sample_method="standard"))
    with pytest.raises(ValueError, match=f"rejection_sample_method='{method}' accepts drafts"):
        check_rejection_method(SimpleNamespace(rejection_sample_method=method))
