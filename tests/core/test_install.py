"""The package as a user gets it: from a wheel or a git URL, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
DRAW = """
import torch, tokendraw
token = tokendraw.sample(torch.tensor([[0.0, 2.0, 1.0]]), top_k=1, backend="portable").tokens
print(int(token), tokendraw.__file__)
"""


def run(*command, cwd, **variables):
    # A git hook's variables would point the commands below at the real repository.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shipped(package):
    files = (path for path in package.rglob("*") if path.is_file())
    return {path.relative_to(package) for path in files if "__pycache__" not in path.parts}


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind."""
    pytest.importorskip("setuptools", minversion="77")
    source = tmp_path / "source"
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tokendraw", source / "tokendraw", ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def wheel(source):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", cwd=source)
    (built,) = source.glob("dist/*-py3-none-any.whl")  # made from the source archive
    return str(built)


def git_url(source):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_has_every_file_and_runs(source, tmp_path, requirement):
    site = tmp_path / "site"
    options = [*OFFLINE, "--no-compile", f"--target={site}"]
    run(*PIP, "install", *options, requirement(source), cwd=tmp_path)
    assert shipped(site / "tokendraw") == shipped(source / "tokendraw")
    assert list(site.glob("tokendraw-*.dist-info/licenses/LICENSE"))

    away = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", DRAW, **away) == f"1 {site / 'tokendraw' / '__init__.py'}\n"
    assert "generate" in run(site / "bin" / "tokendraw", "--help", **away)
