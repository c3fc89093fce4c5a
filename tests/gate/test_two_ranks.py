"""Ranks that were given different things all raise, and can go on afterwards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from two_ranks import KEY


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    store = tmp_path_factory.mktemp("two") / "store"
    script = Path(__file__).with_name("two_ranks.py")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen(
            [sys.executable, script, rank, store], env=environment, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    printed = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(lines.splitlines()[-1]) for lines in printed]


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("rows", "rows"),
        ("no rows", "rows"),
        ("dtype", "dtype"),
        ("rotated key", "watermark keys"),
        ("key", "watermark"),
        ("context", "watermark"),
        ("prf", "watermark"),
        ("order", "features, order"),
    ],
)
def test_both_name_what_differs_and_show_no_key(told, case, named):
    for rank in told:
        assert rank[case].startswith(
            f"ValueError: the ranks were given different settings: {named}"
        )
        assert str(KEY)[:-1] not in rank[case]


@pytest.mark.parametrize(
    ("case", "cause"),
    [("one refusal", "19 columns"), ("one bad argument", "-10"), ("one lacking feature", "masks")],
)
def test_a_rank_that_refuses_leaves_no_other_waiting(told, case, cause):
    assert told[0][case].startswith("ValueError: rank 1 refused")
    assert cause in told[1][case]


def test_the_samplers_still_work(told):
    assert [rank["afterwards"] for rank in told] == ["[[27, 27], [27, 27]]"] * 2
