"""The plugin as another project meets it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tokendraw

pytest_plugins = ["pytester"]

VENDOR = """
import pytest, tokendraw

def backend(name, reason=None, **more):
    return tokendraw.Backend(
        name=name, device_types=("cpu",), priority=1, probe=lambda device: reason, create=print,
        **more,
    )

class Vendor:
    @tokendraw.hookimpl
    def tokendraw_backends(self):
        absent = backend("absent", "no card is fitted", emulation=backend("absent-sim"))
        return [absent, backend("half-ready", dtypes=["float32"], emulation=backend("unused"))]

tokendraw.register(vendor := Vendor())

def pytest_unconfigure():
    tokendraw.unregister(vendor)
"""
ONLY_VENDORS = ("-m", "absent or half_ready")


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest(VENDOR)

    def run(source, *args):
        pytester.makepyfile(test_vendor=source)
        return pytester.runpytest("-p", "tokendraw.testing.plugin", "--strict-markers", "-v", *args)

    return run


def test_the_fixture_runs_each_backend_and_labels_the_emulation_of_an_absent_one(run):
    result = run("def test_it(backend): assert backend.device == 'cpu'", "-rs", *ONLY_VENDORS)
    result.assert_outcomes(passed=2, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "*test_it?absent? SKIPPED*",
            "*test_it?absent-sim-emulated? PASSED*",
            "*test_it?half-ready? PASSED*",
            "SKIPPED*absent is unavailable: no card is fitted",
        ]
    )


def test_an_absent_backend_costs_one_skip_and_one_line(run):
    source = """
        import pytest, tokendraw

        @pytest.mark.absent
        def test_marked(): pass

        @pytest.mark.tokendraw_capability("top-k")
        @pytest.mark.parametrize("case", range(5))
        def test_it(backend, case): pass
    """
    result = run(source, "-m", "absent")
    result.assert_outcomes(passed=5, skipped=1)
    result.stdout.fnmatch_lines(["absent: not tested: no card is fitted"])
    assert run(source, "-m", "absent and not emulated").ret == 0
    run(source, "--backend=absent").assert_outcomes(errors=6)


def test_markers_select_a_backend_with_or_without_its_emulation(run):
    source = "def test_it(backend): pass"
    run(source, "-m", "absent").assert_outcomes(passed=1, skipped=1)
    run(source, "-m", "absent and not emulated").assert_outcomes(skipped=1)


def test_a_marker_on_a_test_narrows_the_fixture(run):
    source = """
        import pytest

        @pytest.mark.half_ready
        def test_it(backend):
            assert backend.name == "half-ready"
    """
    run(source).assert_outcomes(passed=1)


def test_a_backend_that_was_asked_for_fails_and_never_falls_to_its_emulation(run):
    result = run("def test_it(backend): pass", "--backend", "absent")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["absent is unavailable: no card is fitted"])


def test_an_emulation_can_be_asked_for_by_name(run):
    source = "def test_it(backend): assert backend.emulated"
    run(source, "--backend=absent-sim", "--backend=unused").assert_outcomes(passed=2)


@pytest.mark.parametrize("arguments", ["backend", ""])
def test_an_unknown_backend_fails_the_run(run, arguments):
    result = run(f"def test_it({arguments}): pass", "--backend", "abesnt")
    assert result.ret != 0
    assert "there is no backend 'abesnt'; choose from" in str(result.stderr)


def test_a_marker_without_the_fixture_binds_only_modules_that_import_tokendraw(run):
    source = "import pytest\n@pytest.mark.absent\ndef test_it(): pass"
    run(source).assert_outcomes(passed=1)
    run(f"import tokendraw\n{source}").assert_outcomes(skipped=1)
    run(f"import tokendraw\n{source}", "--backend", "absent").assert_outcomes(errors=1)


def test_the_summary_counts_by_capability_and_names_broken_rules(run, pytester):
    source = """
        import pytest

        @pytest.mark.tokendraw_capability("top-k")
        def test_ties_are_cut(backend):
            assert backend.emulated, "a tie was kept"

        @pytest.mark.tokendraw_capability("float16", optional=True)
        def test_halves_are_read(backend):
            pass
    """
    run(source, "--tokendraw-json=out/summary.json", *ONLY_VENDORS).stdout.fnmatch_lines(
        [
            "capability  absent-sim-emulated  half-ready",
            "float16     1 passed             1 skipped",
            "top-k       1 passed             1 failed",
            "absent: not tested: no card is fitted",
            "absent-sim-emulated: passed on cpu (an emulation at reduced sizes, not the hardware)",
            "half-ready: FAILED on cpu",
            "  broken rule: ties are cut",
        ]
    )
    backends = json.loads((pytester.path / "out/summary.json").read_text())["backends"]
    assert [backend["passed"] for backend in backends.values()] == [False, True, False]
    (failure,) = backends["half-ready"]["failures"]
    assert (failure["rule"], failure["capability"]) == ("ties are cut", "top-k")
    assert "a tie was kept" in failure["message"]


def test_an_unrelated_project_keeps_its_names_and_loads_no_torch(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import pytest\n"
        "def pytest_addoption(parser): parser.addoption('--backend')\n"
        "@pytest.fixture\n"
        "def backend(request): return request.config.getoption('backend')\n"
    )
    (tmp_path / "test_other.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.cuda\n"
        "def test_it(backend):\n"
        "    assert backend == 'sqlite'\n"
        "    assert not {'torch', 'numpy', 'numba', 'triton'} & set(sys.modules)\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tokendraw.testing.plugin", "--backend=sqlite"]
    checkout = str(Path(tokendraw.__file__).parent.parent)
    environment = {**os.environ, "PYTHONPATH": checkout, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
    assert "conformance ==" not in done.stdout
