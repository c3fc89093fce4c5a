"""The one list of stages, and what becomes of a stage or a feature that has no code behind it."""

import pytest
import torch

import tokendraw
from tokendraw import BackendError, SamplerConfig
from tokendraw.backends.portable import support
from tokendraw.interface.features import EXTENSIONS, FEATURES, LIBRARY_FEATURES
from tokendraw.interface.orders import ORDERS, STAGE_BITS, Stage, pack_stages, stages_of
from tokendraw.vocab_parallel import VocabParallelSampler


@pytest.fixture
def new_order(monkeypatch):
    monkeypatch.setitem(ORDERS, "new", (*ORDERS["vllm"], "top_a"))
    return "new"


@pytest.mark.parametrize("order", ORDERS)
def test_an_order_has_each_stage_once_and_fits_a_kernels_argument(order):
    stages = stages_of(order)
    assert sorted(stages) == list(Stage)
    packed = pack_stages(stages)
    assert packed < 2**63
    assert tuple(packed >> STAGE_BITS * i & 2**STAGE_BITS - 1 for i in range(len(Stage))) == stages


def test_the_stages_that_a_vendors_slices_are_given_keep_their_name_and_numbers():
    from tokendraw.interface.orders import Stage

    assert [Stage.MIN_P, Stage.TOP_K, Stage.TOP_P, Stage.TYPICAL_P] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_a_stage_with_no_code_is_an_error(name, new_order):
    with pytest.raises(BackendError, match=f"{name} has no code for top_a"):
        tokendraw.sample(torch.zeros(1, 9), order=new_order, backend=name)


def test_portable_and_gaudi_refuse_it(new_order):
    with pytest.raises(BackendError, match="portable has no code for top_a"):
        support._runs(new_order)


def test_vocabulary_parallel_sampling_refuses_it(new_order):
    with pytest.raises(BackendError, match="no code for top_a"):
        VocabParallelSampler("cpu", SamplerConfig(vocab_size=9, order=new_order))


@pytest.mark.parametrize("name", ["reference", "portable", "cpu", "cuda", "gaudi"])
def test_a_built_in_backend_names_every_feature_and_no_other(name):
    (record,) = (backend for backend in tokendraw.list_backends() if backend.name == name)
    assert {*record.features, *LIBRARY_FEATURES} == {*FEATURES, *EXTENSIONS}
