from types import SimpleNamespace

import numba
import pytest
import torch

from tokendraw.testing.compilers import compilations


def test_numba_is_seen_compiling_but_not_running():
    @numba.njit
    def double(x):
        return 2 * x

    with compilations() as first:
        double(1)
    with compilations() as second:
        double(2)
    assert (first, second) == (["numba: double"], [])


def test_torch_compile_is_seen_compiling_but_not_running():
    double = torch.compile(lambda x: 2 * x, backend="eager")
    with compilations() as first:
        double(torch.ones(1))
    with compilations() as second:
        double(torch.ones(1))
    assert (first, second) == (["torch.compile: 1 frames"], [])


def test_tritons_listener_is_borrowed_and_given_back(monkeypatch):
    knobs = pytest.importorskip("triton").knobs.compilation
    heard = []
    monkeypatch.setattr(knobs, "listener", earlier := lambda **event: heard.append(event))
    with compilations() as seen:
        knobs.listener(src=SimpleNamespace(name="scan"), cache_hit=True)
    assert (seen, len(heard), knobs.listener) == (["triton: scan"], 1, earlier)
