"""Checks the engine's source against the seams, without importing it."""

import ast
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from . import seams
from .seams import Seam


class DriftError(RuntimeError):
    """The engine's source is no longer what the plugin relies on."""


def installed_source(package: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec is not None and spec.origin else None


def find_drift(vllm: Path | None = None, vllm_gaudi: Path | None = None) -> list[str]:
    """A sentence for each seam that has moved.

    Each argument is a package's folder. It defaults to the installed package, if there is one.
    """
    causes: list[str] = []
    for package, root, checks in (
        ("vllm", vllm, seams.VLLM),
        ("vllm_gaudi", vllm_gaudi, seams.GAUDI),
    ):
        if root := root or installed_source(package):
            causes += _check_package(package, root, checks)
    return causes


def _check_package(package: str, root: Path, checks: Sequence[Seam]) -> Iterator[str]:
    trees = {file: _parse(root / file) for file in {s.place.partition(":")[0] for s in checks}}
    for seam in checks:
        file, _, path = seam.place.partition(":")
        node = _find(trees[file], path)
        if fault := ("is gone" if node is None else _fault(node, seam)):
            yield f"{seam.cause} ({package}/{seam.place} {fault})"


def _parse(path: Path) -> ast.AST | None:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError):
        return None


def _find(node: ast.AST | None, path: str) -> ast.AST | None:
    for name in filter(None, path.split(".")):
        named = [c for c in getattr(node, "body", ()) if getattr(c, "name", None) == name]
        node = named[-1] if named else None
    return node


def _fault(node: ast.AST, seam: Seam) -> str | None:
    code = ast.unparse(node)  # so that comments and layout do not count
    if missing := [fragment.strip() for fragment in seam.has if fragment not in code]:
        return f"no longer has `{missing[0]}`"
    if due := seam.parameters.split():
        found = [a.arg for a in node.args.args] if isinstance(node, ast.FunctionDef) else []
        if found[: len(due)] != due:
            return f"now takes ({', '.join(found)})"
    if seam.only and (new := _names_used(node) - set(seam.only.split())):
        return f"now uses {', '.join(sorted(new))}"
    return None


def _names_used(function: ast.AST) -> set[str]:
    nodes = [node for statement in getattr(function, "body", ()) for node in ast.walk(statement)]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {callee.id for callee in called if isinstance(callee, ast.Name)}
