import random
from math import log

import pytest

from ...interface.orders import ORDERS
from ..engine import Engine
from ..judge import Judge
from ..traffic import Traffic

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


@pytest.mark.parametrize(
    ("setup", "kept"), [("everything", {0}), ("top-p first", {0, 1}), ("shuffled", {0, 1})]
)
def test_top_p_before_top_k_takes_its_share_of_the_whole_row(subject, setup, kept):
    logits = [log(share) for share in (0.5, 0.3, 0.1, 0.1)]
    Engine(subject, setup).expect_kept(logits, kept, top_k=2, top_p=0.6)


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(150, 0.3005, 121), (110, 0.6, 110)])
def test_a_large_top_k_after_top_p_keeps_the_shorter_of_the_two(subject, top_k, top_p, kept):
    engine = Engine(subject, "top-p first")
    engine.expect_kept([0.0] * 400, range(kept), top_k=top_k, top_p=top_p)


def test_only_the_filters_after_the_temperature_see_it(subject):
    engine = Engine(subject, "shuffled")
    engine.expect_kept(_LOGITS, {0, 1, 2}, temperature=0.5, top_p=0.8)
    engine.expect_kept(_LOGITS, {0, 1}, temperature=0.5, min_p=0.3)
    engine.expect_kept(_LOGITS, {0, 1, 2}, temperature=2, top_p=0.8, min_p=0.45)


def test_filters_after_xtc_start_from_the_first_token_that_it_leaves(subject):
    engine = Engine(subject, "shuffled", needs=["filters"])
    xtc = {"xtc_probability": 1, "xtc_threshold": 0.14}
    engine.expect_kept(_LOGITS, {2}, top_k=1, **xtc)
    engine.expect_kept(_LOGITS, {2, 3}, top_k=2, **xtc)
    engine.expect_kept(_LOGITS, {2, 3}, top_n_sigma=1, **xtc)  # 0.41 and 1.10 under, against 0.45
    engine.expect_effect(_LOGITS, {2: 0}, temperature=0, min_p=0.1, **xtc)
    far = {"xtc_probability": 1, "xtc_threshold": 1e-20}  # the peak outweighs what is left
    engine.expect_kept([0, -46, -46.5, -47, -50], {1, 2}, top_p=0.7, **far)


@pytest.mark.parametrize("seed", range(8))
def test_a_shuffled_order_equals_the_references(subject, seed):
    if seed >= subject.size(8, emulated=0, accelerator=1):
        pytest.skip("each order may cost a compilation, or a slow emulation")
    stages = ORDERS["vllm"]
    engine = Engine(subject, "shuffled", order=random.Random(seed).sample(stages, len(stages)))
    traffic, rows = Traffic(engine.config, seed), 64
    requests = [traffic.request() for _ in range(rows)]
    batch = engine.batch([engine.add(**request) for request in requests])
    logits = engine.place(traffic.logits(rows), batch)
    result = engine.sampler.sample(logits, batch)
    for row, fault in Judge(engine.config, logits, batch, None).faults(result).items():
        raise AssertionError(f"{engine.config.order}, row {row}: {fault}\n{requests[row]}")
