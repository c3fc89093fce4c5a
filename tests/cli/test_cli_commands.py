"""`backends`, `warmup`, `bench` and `check`."""

import json
import re
import subprocess
import sys

import pytest

import tokendraw
from tokendraw.cli import bench

BENCH = ["bench", "--device=cpu", "--vocab-size=100", "--rows", "1", "3"]

FAULTY_PLUGIN = """
import tokendraw
from tokendraw.backends.portable import PortableSampler

class LastTie(PortableSampler):
    def pick(self, scores, chunk):
        return scores.shape[1] - 1 - scores.flip(1).argmax(1)

@tokendraw.hookimpl
def tokendraw_backends():
    record = dict(device_types=("cpu",), priority=0, probe=lambda device: None, create=LastTie)
    return [tokendraw.Backend(name="faulty", **record)]
"""


@pytest.fixture
def absent():
    class Plugin:
        @tokendraw.hookimpl
        def tokendraw_backends(self):
            record = {"priority": 99, "probe": lambda device: "no card is fitted", "create": print}
            return [
                tokendraw.Backend(name="absent", device_types=("cpu",), **record),
                tokendraw.Backend(name="alien", device_types=("abacus",), **record),
            ]

    tokendraw.register(plugin := Plugin())
    yield
    tokendraw.unregister(plugin)


def test_backends_shows_why_one_is_unavailable_and_what_each_device_gets(cli, absent):
    status, out, err = cli("backends")
    assert (status, err) == (0, "")
    assert re.search(r"^absent +99 +cpu +no: no card is fitted$", out, re.M)
    assert re.search(r"^reference +0 +any +yes$", out, re.M)
    assert re.search(r"^cpu +cpu$", out, re.M)
    assert re.search(r"^abacus +none: cannot use device", out, re.M)


def test_backends_as_json_follows_the_forcing_variable(cli, absent, monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "reference")
    listing = json.loads(cli("backends", "--json")[1])
    first = listing["backends"][0]
    assert (first["name"], first["available"], first["reason"]) == (
        "absent",
        False,
        "no card is fitted",
    )
    assert listing["devices"]["cpu"] == {"backend": "reference", "reason": None}


def test_warmup_compiles_the_variants_of_the_config_that_it_is_given(cli, refusal):
    status, out, err = cli("warmup", "--device=cpu", "--dtype=bfloat16", "--features", "logprobs")
    assert (status, err) == (0, "")
    assert out.startswith("backend cpu on cpu: 7 variants in ")
    assert {"resolve", "scan[bfloat16]", "logprobs"} <= set(out.split())
    assert "invalid choice" in refusal("warmup", "--features", "penalty")
    assert "vocab_size" in refusal("warmup", "--device=cpu", "--vocab-size=9999999")


def test_bench_times_each_available_backend_with_progress(cli, absent, monkeypatch):
    monkeypatch.setattr(bench, "_MOST_CALLS", 2)
    status, out, err = cli(*BENCH, "--dtype=float32", "--json")
    results = json.loads(out)["results"]
    assert (status, len(results)) == (0, 8)
    assert all(list(r["microseconds"]) == ["cpu", "portable", "reference"] for r in results)
    assert "[3/3] reference ........\n" in err


def test_bench_prints_a_table_of_the_backends_asked_for(cli, monkeypatch):
    monkeypatch.setattr(bench, "_MOST_CALLS", 2)
    lines = cli(*BENCH, "--backend=reference")[1].splitlines()
    assert lines[1].split() == ["workload", "rows", "reference"]
    assert re.fullmatch(r"greedy +1 +[\d,]+", lines[2])


def test_check_fails_a_faulty_backend_and_names_the_rule(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_PLUGIN)
    (metadata := tmp_path / "faulty-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tokendraw]\nfaulty = faulty\n")
    start = f"import sys; sys.path.append({str(tmp_path)!r}); import tokendraw.__main__"
    command = [sys.executable, "-c", start, "check", "faulty", "-k", "greedy_takes"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "row 0: got token 63, status OK; due: token 5, status OK" in done.stdout
    assert "broken rule: greedy takes the lowest id among equal logits" in done.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "required: COMMAND"),
        (["check", "abacus"], "there is no backend 'abacus'"),
        (["check", "absent"], "backend 'absent' is unavailable: no card is fitted"),
        (["check", "reference", "--device=abacus"], "device='abacus'"),
        (["bench", "--backend=absent", "--device=cpu"], "no card is fitted"),
        (["bench", "--vocab-size=99999999"], "vocab_size=99999999 is not valid"),
        (["bench", "--rows", "-1"], "not a positive integer"),
    ],
)
def test_a_users_error_takes_one_line(refusal, absent, args, message):
    assert message in refusal(*args)


def test_check_without_its_extra_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    assert "pip install 'tokendraw[check]'" in refusal("check", "reference")
