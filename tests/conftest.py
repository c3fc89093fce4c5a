import os
import subprocess
import sys
from pathlib import Path

import pytest

# Threads that spin while they wait make the tests several times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores already
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# Ranks meet on loopback, whatever the machine's name resolves to.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

import torch
import torch.distributed as dist

import tokendraw

if "PYTEST_XDIST_WORKER" in os.environ:  # a plugin may have imported torch before this file
    torch.set_num_threads(1)

# Triton reads this as it is imported. Without a GPU, its interpreter stands in for one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

_ROOT = Path(__file__).parents[1]


def _process_state():
    return {
        "process group": dist.is_available() and dist.is_initialized(),
        "backends": [backend.name for backend in tokendraw.list_backends()],
        "variables": {k: v for k, v in os.environ.items() if k.startswith("TOKENDRAW_")},
        "folder": Path.cwd(),
        "threads": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "default device": torch.get_default_device(),
        "gradients": torch.is_grad_enabled(),
    }


@pytest.fixture(autouse=True)
def _process_left_as_found():
    """Fails the test that leaks, not whichever one its worker happens to run later."""
    before = _process_state()
    yield
    assert _process_state() == before, "the test left process-wide state behind"


@pytest.fixture(scope="session")
def fresh_python():
    """Runs Python on this checkout, with Triton's compiler on, and returns what it printed."""

    def run(*arguments):
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        paths = [str(_ROOT), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def one_thread():
    """On small rows, torch's threads only slow the reference down."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
