"""The paths that meet Intel's package, against a stand-in for it."""

import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

import tokendraw
from tokendraw.backends import gaudi
from tokendraw.backends.gaudi import runtime


def probe():
    return gaudi.tokendraw_backends()[0].probe(torch.device("hpu"))


def test_without_the_package_the_reason_says_where_to_get_it(monkeypatch):
    monkeypatch.setattr(gaudi, "_DISTRIBUTION", "a-distribution-that-is-not-installed")
    assert "Intel's Gaudi software" in probe()


def test_with_the_package_the_driver_decides(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "1.24.0")
    reasons = []
    for is_available in (lambda: True, lambda: False, lambda: 1 / 0):
        module = SimpleNamespace(is_available=is_available)
        monkeypatch.setitem(sys.modules, "habana_frameworks.torch.hpu", module)
        reasons.append(probe())
    assert reasons[0] is None
    assert "no Gaudi card" in reasons[1]
    assert "ZeroDivisionError" in reasons[2]


def test_in_lazy_mode_a_stage_runs_between_two_mark_steps(monkeypatch):
    events = []
    bridge = SimpleNamespace(is_lazy=lambda: True, mark_step=lambda: events.append("mark"))
    for name in ("utils.internal", "core"):
        monkeypatch.setitem(sys.modules, f"habana_frameworks.torch.{name}", bridge)
    runtime._card_runtime.__wrapped__().run(lambda: events.append("stage"))
    assert events == ["mark", "stage", "mark"]


def test_a_bad_compile_switch_is_refused(monkeypatch):
    monkeypatch.setenv(runtime.COMPILE_VARIABLE, "yes")
    with pytest.raises(tokendraw.BackendError, match="give 0 or 1"):
        runtime._card_runtime.__wrapped__()
