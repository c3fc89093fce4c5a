"""A Triton whose private interface has changed must cost speed, and nothing else."""

import pytest
import torch

from tokendraw import BackendError, BackendWarning

pytest.importorskip("triton")

from tokendraw.backends.cuda.runtime import binding, launch
from tokendraw.backends.cuda.runtime.variants import SELF_TEST

pytestmark = pytest.mark.cuda


def refusing(kernel, spec, index):
    raise TypeError("function takes exactly 14 arguments")


def launching_one_program(kernel, spec, index, bind=binding.bind_directly):
    return lambda programs, *arguments: bind(kernel, spec, index)(1, *arguments)


@pytest.fixture
def self_test():
    return SELF_TEST.compile(launch.current_target(0))


def test_this_triton_takes_the_direct_call(self_test):
    assert binding.checked_binding(self_test, 0) is binding.bind_directly


@pytest.mark.parametrize(
    ("broken", "cause"), [(refusing, "14 arguments"), (launching_one_program, "it gave")]
)
def test_a_launcher_that_fails_is_replaced_with_a_warning(monkeypatch, broken, cause):
    from cuda_engine import Engine, model_logits

    logits = model_logits(12)
    due = Engine("serving").step(logits)
    monkeypatch.setattr(binding, "bind_directly", broken)
    monkeypatch.setattr(launch, "_bind", None)
    monkeypatch.setattr(launch, "_loaded", {})
    with pytest.warns(BackendWarning, match=cause):
        engine = Engine("serving")
    assert launch._bind is binding.bind_through_triton
    assert torch.equal(engine.step(logits), due)


def test_if_neither_launcher_works_the_error_names_a_way_out(monkeypatch, self_test):
    monkeypatch.setattr(binding, "bind_directly", refusing)
    monkeypatch.setattr(binding, "bind_through_triton", refusing)
    with pytest.raises(BackendError, match="TOKENDRAW_BACKEND=portable"):
        binding.checked_binding(self_test, 0)
