"""What a list of stages means, and who is given one."""

import pickle
from dataclasses import replace

import pytest
import torch

import tokendraw
from tokendraw import BackendError, SamplerConfig
from tokendraw.interface.features import FEATURES
from tokendraw.interface.orders import ORDERS
from tokendraw.registry.selection import probe_backend
from tokendraw.vocab_parallel import VocabParallelSampler


def config(order):
    return SamplerConfig(vocab_size=9, order=order)


@pytest.mark.parametrize("name", ORDERS)
def test_a_list_equal_to_a_named_order_is_that_order(name):
    assert config(list(ORDERS[name])) == config(ORDERS[name]) == config(name)


def test_sglangs_order_is_a_list_so_that_no_released_backend_is_given_a_new_name():
    assert config("sglang") == config(["temperature", "top_p", "top_k", "min_p"])
    assert "custom_orders" in config("sglang").features


def test_a_stage_that_is_left_out_keeps_its_place_in_the_default_order():
    assert config(["temperature", "top_k", "top_p", "min_p"]).order == "transformers"
    assert config([]).order == config(["xtc"]).order == "vllm"
    assert config(["top_p", "top_k"]).order == (
        *("temperature", "top_n_sigma", "min_p", "top_p", "top_k"),
        *("typical_p", "epsilon_cutoff", "eta_cutoff", "xtc"),
    )


def test_the_setting_of_a_stage_that_is_left_out_still_applies():
    logits = torch.tensor([[0.5, 0.3, 0.1, 0.1]]).log()
    options = {"order": ["top_p", "top_k"], "mask_width": 4, "backend": "reference"}
    assert tokendraw.sample(logits, min_p=0.5, **options).masks.counts.tolist() == [2]


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (["top_k", "top_p", "top_k"], "'top_k' twice"),
        (["top_k", "typ_p"], "'typ_p', which is none of the stages .*typical_p"),
        (["vllm"], "'vllm', which is none"),
        ([["top_k"]], "none of the stages"),
        ("top_p,top_k", "or a list of stages"),
        ({"top_p", "top_k"}, "or a list of stages"),
        (None, "or a list of stages"),
    ],
)
def test_a_bad_order_is_refused_with_its_cause(order, message):
    with pytest.raises(ValueError, match=message):
        config(order)


def test_a_config_with_a_list_can_be_hashed_stored_and_changed():
    custom = config(["top_p", "top_k"])
    assert {pickle.loads(pickle.dumps(custom)), replace(custom)} == {custom}
    assert custom.features == ("custom_orders", "orders")
    assert replace(custom, order="llama.cpp") == config("llama.cpp")


@pytest.mark.parametrize("features", [["orders"], FEATURES])
def test_a_backend_that_knows_only_the_names_is_refused_a_list(features):
    (portable,) = (backend for backend in tokendraw.list_backends() if backend.name == "portable")
    vendors = replace(portable, features=features)
    assert probe_backend(vendors, "cpu", config(ORDERS["llama.cpp"])) is None
    assert "custom_orders" in probe_backend(vendors, "cpu", config(["top_p", "top_k"]))


def test_vocabulary_parallel_sampling_refuses_a_list_by_name():
    with pytest.raises(BackendError, match="custom_orders"):
        VocabParallelSampler("cpu", config(["top_p", "top_k"]))
