"""Users' text stays text on a terminal, and a failed write takes one line."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest

import tokendraw
from tokendraw.cli import main
from tokendraw.cli.output import Results
from tokendraw.cli.streaming import Transcript

CLEAR, SHOWN = "\x1b[2J", r"\x1b[2J"
COMMANDS = [
    "--version",
    "generate --help",
    "backends",
    "backends --json",
    "detect ids --ids --threshold 1",
    "bench --backend reference --device cpu --rows 1 --vocab-size 8",
    "doctor vllm",
]
needs_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_terminal(*args):
    with redirect_stdout(Terminal()) as out, redirect_stderr(Terminal()) as err:
        try:
            main(args)
        except SystemExit as stop:
            assert stop.code == 2
    return out.getvalue() + err.getvalue()


@pytest.fixture(autouse=True)
def _ids_and_key(tmp_path, monkeypatch):
    (tmp_path / "ids").write_text("1 2 3")
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", "7")
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()


@pytest.mark.parametrize(
    "args", [["detect", f"a{CLEAR}"], ["backends", f"--{CLEAR}"], ["detect", "--ids", f"b{CLEAR}"]]
)
def test_an_argument_is_shown_as_text_in_errors_and_warnings(args, tmp_path):
    (tmp_path / f"b{CLEAR}").write_text("1 2 3")
    shown = on_terminal(*args)
    assert SHOWN in shown and "\x1b" not in shown


def test_a_plugins_reason_is_shown_as_text_in_its_own_row():
    class Vendor:
        @tokendraw.hookimpl
        def tokendraw_backends(self):
            record = {"name": "acme", "device_types": ("cpu",), "priority": 1, "create": print}
            return [tokendraw.Backend(**record, probe=lambda device: f"no{CLEAR}\ncard")]

    tokendraw.register(vendor := Vendor())
    try:
        assert f"no{SHOWN} card" in on_terminal("backends")
    finally:
        tokendraw.unregister(vendor)


def test_prompts_and_answers_are_text_on_a_terminal_and_exact_in_a_file():
    def transcript(stream):
        Transcript([CLEAR, "b"], Results(stream)).write(0, "é\t\x07\x9b\ra\u202e\r\n")
        return stream.getvalue()

    assert transcript(Terminal()) == f"==> {SHOWN} <==\né\t" + r"\x07\x9b\ra\u202e" + "\r\n"
    assert transcript(io.StringIO()) == f"==> {CLEAR} <==\né\t\x07\x9b\ra\u202e\r\n"


def test_a_character_that_stdout_cannot_hold_is_replaced():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    Results(stream).write("café")
    assert stream.buffer.getvalue() == b"caf?"


@needs_full
@pytest.mark.parametrize("command", [*COMMANDS, "check reference -k greedy_takes"])
def test_a_full_disk_is_told_in_one_line(cli, command):
    with open("/dev/full", "w") as full, redirect_stdout(full):
        status, _, err = cli(*command.split())
    told = [line for line in err.splitlines() if not line.startswith("[1/1]")]  # bench's progress
    assert (status, told) == (2, ["tokendraw: cannot write the output: No space left on device"])


def test_a_closed_stdout_or_stdin_is_told_in_one_line(refusal, monkeypatch):
    with redirect_stdout(None):
        assert "stdout is closed" in refusal("backends")
    monkeypatch.setattr(sys, "stdin", None)
    assert "stdin is closed" in refusal("detect", "-")


def test_a_closed_pipe_is_told_to_a_person():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe), redirect_stderr(Terminal()) as err:
        assert main(["--version"]) == 141
    assert err.getvalue() == "tokendraw: cannot write the output: Broken pipe\n"


@needs_full
@pytest.mark.parametrize(
    ("rest", "lines"),
    [("--help >/dev/full", 1), ("--help >&-", 1), ("x 2>/dev/full", 0), ("x 2>&-", 0)],
)
def test_python_adds_nothing_as_it_exits(rest, lines):
    environment = os.environ | {"PYTHONPATH": os.path.dirname(tokendraw.__path__[0])}
    command = ["sh", "-c", f'"$0" -m tokendraw {rest}', sys.executable]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", lines)


def test_check_ends_with_its_verdict(cli):
    status, out, _ = cli("check", "reference", "-k", "greedy_takes or graph")
    assert (status, out.splitlines()[-1]) == (0, "reference: passed on cpu")
    assert "skipped" in out and "SKIPPED" not in out
