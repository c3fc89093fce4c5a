"""Run the conformance suite on one backend."""

import argparse
import codecs
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..testing.targets import named_target
from .extras import require_extra
from .output import note, say

_PACKAGE = Path(__file__).resolve().parent.parent
_NO_TESTS = 5  # pytest's exit status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a backend, as `tokendraw backends` lists it")
    parser.add_argument("--device", help="default: the first that the backend can run on")
    parser.add_argument(
        "--json", action="store_true", help="print the summary as JSON, and the rest to stderr"
    )
    parser.add_argument("-k", metavar="WORDS", help="run only the matching tests, as in pytest")
    parser.add_argument("-x", action="store_true", help="stop at the first failure")


def run(args: argparse.Namespace) -> int:
    require_extra("check", "pytest", "hypothesis", "scipy")
    target = named_target(args.name, args.device)
    if target.unavailable:
        raise ValueError(f"backend {args.name!r} is unavailable: {target.unavailable}")

    # A process of its own, which no project's pytest settings or plugins can reach.
    with tempfile.TemporaryDirectory() as scratch:
        summary = Path(scratch, "summary.json")
        suite = _PACKAGE / "testing" / "conformance"
        # With our own path, so that a checkout in the working directory shadows nothing.
        start = f"import sys; sys.path[:] = {sys.path!r}; import pytest; sys.exit(pytest.main())"
        command = [sys.executable, "-c", start, str(suite), "--tb=short"]
        command += ["-qq", "-rN"]  # nothing follows the verdict
        command += ["-c", os.devnull, f"--rootdir={suite}", f"--confcutdir={suite}"]
        command += ["-p", "tokendraw.testing.plugin", "-p", "no:cacheprovider"]
        command += [f"--tokendraw-backend={args.name}", f"--tokendraw-device={target.device}"]
        command += [f"--tokendraw-json={summary}", *["-x"] * args.x]
        command += ["-k", args.k] if args.k else []
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        environment["HYPOTHESIS_STORAGE_DIRECTORY"] = scratch
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning is slow on a busy machine
        environment["COLUMNS"] = str(shutil.get_terminal_size().columns)
        environment["PYTHONIOENCODING"] = "utf-8"
        status = _relay(
            command, environment, partial(note, end="") if args.json else sys.stdout.write
        )
        if args.json and summary.exists():
            print(summary.read_text(encoding="utf-8"), end="")
    if status < 0:
        say(f"the suite was killed by signal {-status}")
    elif status == _NO_TESTS:
        say(f"no test matches {args.k!r}")
    elif status > 1:
        say(f"the suite did not run to its end: pytest's exit status is {status}")
    return 0 if status == 0 else 1


def _relay(command: list[str], environment: dict[str, str], write: Callable[[str], object]) -> int:
    """Pass a process's output through ours: it holds a vendor's text, and writing may fail."""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout is not None
        chunks = iter(partial(process.stdout.read, 4096), b"")
        try:
            for text in codecs.iterdecode(chunks, "utf-8", "replace"):
                write(text)
        except BaseException:
            process.kill()
            raise
    return process.returncode
