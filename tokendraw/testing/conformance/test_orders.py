from math import log

import pytest

from ..engine import Engine

pytestmark = pytest.mark.tokendraw_capability("orders", optional=True)

_LOGITS = [log(share) for share in (0.4, 0.3, 0.15, 0.1, 0.05)]


@pytest.mark.parametrize(
    ("setup", "kept"), [("everything", {0}), ("transformers", {0, 1}), ("llama.cpp", {0, 1})]
)
def test_min_p_comes_before_top_p_only_in_the_default_order(subject, setup, kept):
    Engine(subject, setup).expect_kept(_LOGITS, kept, min_p=0.5, top_p=0.55)


@pytest.mark.parametrize(("setup", "kept"), [("transformers", {0, 1}), ("llama.cpp", {0, 1, 2})])
def test_temperature_comes_last_only_in_the_order_of_llama_cpp(subject, setup, kept):
    engine = Engine(subject, setup)
    engine.expect_kept(_LOGITS, kept, temperature=0.5, top_p=0.8)
    engine.expect_kept(_LOGITS, kept, temperature=0.5, min_p=0.3)


@pytest.mark.parametrize(("setup", "kept"), [("transformers", {0}), ("llama.cpp", {1})])
def test_typical_p_comes_before_top_p_only_in_the_order_of_llama_cpp(subject, setup, kept):
    Engine(subject, setup, needs=["filters"]).expect_kept(_LOGITS, kept, typical_p=0.2, top_p=0.6)


def test_with_temperature_last_a_greedy_row_takes_the_first_that_the_filters_leave(subject):
    engine = Engine(subject, "llama.cpp", needs=["filters"])
    engine.expect_effect(_LOGITS, {2: 0}, temperature=0, xtc_probability=1, xtc_threshold=0.14)
