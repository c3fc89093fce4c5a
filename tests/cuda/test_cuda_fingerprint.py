"""A compiled kernel is kept on disk under a hash of some files. One left out leaves it stale."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tokendraw

pytest.importorskip("triton")

from tokendraw.backends.cuda.runtime import fingerprint

ROOT = Path(tokendraw.__file__).parents[1]
KERNELS = set((ROOT / "tokendraw/backends/cuda/kernels").rglob("*.py"))


def imports(path):
    """Each name that the file takes from this package at run time, and the file that has it."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("tokendraw") for alias in node.names), path
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if source.startswith("tokendraw") else ():
                module = __import__(source, fromlist=[alias.name])  # the name may be a module
                value = getattr(module, alias.name)
                yield alias.name, Path(getattr(value, "__file__", module.__file__))


def test_the_kernels_and_what_they_import_are_hashed_and_nothing_else():
    imported = {source for path in KERNELS for _, source in imports(path)}
    imported |= {source for path in imported for name, source in imports(path) if name.isupper()}
    assert set(fingerprint.sources()) == KERNELS | imported


def test_a_hashed_file_takes_no_constant_from_one_that_is_not():
    hashed = set(fingerprint.sources())
    for path in hashed:
        for name, source in imports(path):
            assert source in hashed or not name.isupper(), f"{path.name} takes {name}"


def test_an_edit_changes_the_fingerprint(monkeypatch, tmp_path):
    source = tmp_path / "limits.py"
    monkeypatch.setattr(fingerprint, "sources", lambda: [source])
    seen = set()
    for text in ("GROUP = 64", "GROUP = 32"):
        source.write_text(text)
        seen.add(fingerprint.fingerprint.__wrapped__())
    assert len(seen) == 2
