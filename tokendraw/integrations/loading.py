"""Foresees whether an engine would load our plugin, without importing the engine here."""

import json
import os
import subprocess
import sys
from collections.abc import Collection
from importlib.metadata import entry_points
from typing import Any

_ENTRY_POINT = "tokendraw"
_MARK = "answer: "  # an engine logs to the same stream


def why_not_loaded(
    engine: str, group: str, variable: str, allowed: Collection[str] | None
) -> str | None:
    """`allowed` holds the plugins that the engine's `variable` lists, or None for all of them."""
    if _ENTRY_POINT not in entry_points(group=group).names:
        return f"{engine} cannot find the plugin; install tokendraw with pip, and not by PYTHONPATH"
    if allowed is not None and _ENTRY_POINT not in allowed:
        return f"{variable}={os.environ[variable]!r} leaves it out; add {_ENTRY_POINT} to that list"
    return None


def ask(question: str) -> tuple[Any, str | None]:
    """Run code that sets `answer`, and return that and None; or None and its error.

    It runs in another process, since importing an engine fixes its platform and changes the
    environment.
    """
    code = (
        f"import json, sys\nsys.path[:] = sys.argv[1:]\n{question}\n"
        f"print('\\n{_MARK}' + json.dumps(answer))"
    )
    command = [sys.executable, "-c", code, *sys.path]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if answers := [line for line in done.stdout.splitlines() if line.startswith(_MARK)]:
        return json.loads(answers[-1].removeprefix(_MARK)), None
    return None, done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
