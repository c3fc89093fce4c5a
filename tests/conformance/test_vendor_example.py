"""The two example backends, installed and checked as a vendor would."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "acme-backend"
GUIDE = (ROOT / "docs" / "backends.md").read_text(encoding="utf-8")


def python(site, *args):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
    environment.pop("TOKENDRAW_BACKEND", None)
    command = [sys.executable, *args]
    done = subprocess.run(command, cwd=site, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site, build = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("build")
    source = shutil.copytree(EXAMPLE, build / "source")  # building leaves files in the source
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    python(build, "-m", "pip", "install", *offline, f"--target={site}", str(source))
    return site


def test_the_example_is_under_60_lines_and_the_guide_shows_its_sampler():
    assert (
        sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("tokendraw_acme/*.py")) < 60
    )
    assert (EXAMPLE / "tokendraw_acme" / "sampler.py").read_text() in GUIDE
    assert (EXAMPLE / "tokendraw_acme_plain" / "penalties.py").read_text() in GUIDE


def test_the_examples_reach_for_no_private_member_and_no_packed_layout():
    """tests/released holds their imports to the page of public names."""
    trees = [ast.parse(path.read_text()) for path in EXAMPLE.glob("*/*.py")]
    used = {n.attr for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
    assert {"history", "prompt_length", "read"} <= used
    assert not [name for name in used if name.startswith("_") or name in ("state", "options")]


def test_the_example_is_discovered_and_selected_by_priority(site):
    listing = json.loads(python(site, "-m", "tokendraw", "backends", "--json"))
    assert listing["devices"]["cpu"]["backend"] == "acme"


def test_the_example_gets_a_marker_that_selects_it_in_the_shipped_suite(site):
    suite = ["--pyargs", "tokendraw.testing.conformance", "-p", "tokendraw.testing.plugin"]
    options = ["--strict-markers", "-m", "acme", "-k", "golden", "-v"]
    output = python(site, "-m", "pytest", *suite, *options)
    assert set(re.findall(r"::test_\w+\[([a-z]+)", output)) == {"acme"}
    assert "acme: passed on cpu" in output


def test_the_example_passes_the_check_which_ends_with_its_verdict(site):
    output = python(site, "-m", "tokendraw", "check", "acme")
    assert output.splitlines()[-1] == "acme: passed on cpu"
    assert len(output.splitlines()) < 70 and "SKIPPED" not in output
    assert re.search(r"^penalties +\d+ passed", output, re.MULTILINE)
    assert re.search(r"^logprobs +\d+ passed", output, re.MULTILINE)


def test_the_example_from_scratch_passes_the_check(site):
    summary = json.loads(python(site, "-m", "tokendraw", "check", "acme-plain", "--json"))
    assert list(summary["backends"]) == ["acme-plain"]
    assert summary["backends"]["acme-plain"]["passed"]
    capabilities = summary["backends"]["acme-plain"]["capabilities"]
    assert capabilities["float32"]["passed"] == capabilities["float16"]["skipped"] > 0
    assert capabilities["penalties"]["passed"] > 0 < capabilities["logprobs"]["passed"]
