import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

KINDS = ["biased", "tied_and_scaled", "nested", "fused", "odd_heads", "in_place"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("parallelize_ranks.py")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), folder], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_those_of_one_process_to_within_rounding(ranks, kind):
    assert all(rank[kind]["error"] < 1e-5 for rank in ranks)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_holds_only_its_slice_of_the_vocabulary(ranks, kind):
    assert [rank[kind]["embedding_rows"] for rank in ranks] == [51, 50]
    assert [rank[kind]["embedding_stored_rows"] for rank in ranks] == [51, 50]


def test_the_styles_follow_the_models_plan(ranks):
    styles = ranks[0]["biased"]["styles"]
    assert styles["model.layers.1.self_attn.k_proj"] == "colwise"
    assert styles["model.layers.1.mlp.down_proj"] == "rowwise"
    assert styles["model.embed_tokens"] == styles["lm_head"] == "vocabulary"
    assert ranks[0]["fused"]["styles"]["model.layers.0.mlp.down_proj"] == "rowwise_split_input"
    nested = ranks[0]["nested"]["styles"]
    assert nested["model.language_model.layers.0.self_attn.o_proj"] == "rowwise"
    assert {style for name, style in nested.items() if "vision" in name} == {"replicate"}


def test_tied_weights_stay_one_parameter(ranks):
    assert [ranks[0][kind]["tied"] for kind in KINDS[:3]] == [False, True, True]


def test_attention_whose_heads_do_not_divide_stays_whole(ranks):
    found = ranks[0]["odd_heads"]
    assert list(found["kept_whole"]) == [f"model.layers.{i}.self_attn" for i in (0, 1)]
    assert found["styles"]["model.layers.0.self_attn.q_proj"] == "replicate"
    assert found["styles"]["model.layers.0.mlp.up_proj"] == "colwise"


def test_the_logits_can_stay_sharded_on_the_vocabulary(ranks):
    assert ranks[0]["in_place"]["placements"] == "(Shard(dim=2),)"
    assert ranks[0]["biased"]["placements"] == "None"


def test_both_ranks_generate_the_tokens_of_one_process(ranks):
    assert ranks[0]["tokens"][0] == ranks[0]["tokens"][1] == ranks[1]["tokens"][1]


def test_a_split_model_compiles_as_one_graph(ranks):
    assert all(rank["compiled_error"] < 1e-4 for rank in ranks)


def test_an_id_outside_the_vocabulary_raises_on_every_rank(ranks):
    assert [rank["bad_ids"] for rank in ranks] == [[-1, 101]] * 2
