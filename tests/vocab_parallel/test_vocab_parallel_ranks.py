"""Real processes on gloo. Where there is a GPU, they all share it."""

import os
import subprocess
import sys
import time
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch
from split_cases import CASES, config_of, play
from split_ranks import MEMBERS

from tokendraw import Status, create_sampler


@cache
def one_device(name, world):
    reference = create_sampler("cpu", config_of(CASES[name]), backend="reference")
    return play(CASES[name], world, "cpu", reference.sample)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("split_ranks.py")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), folder], env=environment)
        for rank in range(4)
    ]
    try:
        for name, world in product(CASES, MEMBERS):  # while the ranks start
            one_device(name, world)
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)  # a rank that hangs says where, and exits
        assert codes == [0] * 4
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


@pytest.mark.parametrize("world", MEMBERS)
@pytest.mark.parametrize("name", CASES)
def test_every_rank_gets_the_result_of_one_device(ranks, name, world):
    due = one_device(name, world)
    first, *others = (ranks[rank][name, world]["results"] for rank in MEMBERS[world])
    assert set(torch.cat([step["status"] for step in due]).tolist()) == set(Status)
    torch.testing.assert_close(first, due, rtol=2e-5, atol=2e-5, equal_nan=True)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_the_collectives_do_not_depend_on_the_data(ranks, name):
    assert len({call for rank in ranks for call in rank[name, 4]["traffic"]}) == 1
    assert len({ranks[0][name, world]["traffic"][0][0] for world in (2, 3, 4)}) == 1


@pytest.mark.parametrize(("name", "saving"), [("no filter", 100), ("top-k", 100), ("top-p", 10)])
def test_far_fewer_bytes_move_than_in_a_gather(ranks, name, saving):
    gathered = 4 * (151_936 * 3 // 4) * torch.bfloat16.itemsize
    found = [rank["at_full_size"][name] for rank in ranks]
    assert [rank["tokens"] for rank in found] == [found[0]["due"]] * 4
    assert 0 < found[0]["bytes"] * saving <= gathered


def test_a_dtensor_of_a_padded_head_is_sampled_as_it_lies(ranks):
    assert [rank["sharded"]["tokens"] for rank in ranks] == [ranks[0]["sharded"]["due"]] * 4


def test_logits_that_are_split_otherwise_are_refused_by_every_rank(ranks):
    for found in (rank["sharded"] for rank in ranks):
        assert "shard them on the vocabulary" in found["replicated"]
        assert "pass columns=258" in found["other_split"]
        assert "logits have 9 columns" in found["narrow"]


def test_ranks_that_disagree_all_raise_at_creation(ranks):
    for found in (rank["misuses"] for rank in ranks):
        assert "different settings" in found["disagree"]
        assert "fall short of vocab_size=1003" in found["short"]


def test_a_row_that_the_shortlist_cannot_serve_is_invalid(ranks):
    due = [Status.INVALID] * 4 + [Status.OK] * 4
    assert [rank["misuses"]["status"] for rank in ranks] == [due] * 4


def test_a_rank_that_dies_gives_the_others_an_error(ranks):
    assert [rank["death"].partition(":")[0] for rank in ranks[:3]] == ["RankError"] * 3
