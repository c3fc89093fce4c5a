"""Checks an engine's source against what a plugin relies on, without importing it.

Code is compared as syntax trees, so layout, comments, docstrings and annotations do not count.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class DriftError(RuntimeError):
    """The engine's source is no longer what the plugin relies on."""


@dataclass(frozen=True)
class Seam:
    """A fact about one place in an engine's source.

    Attributes:
        place: A file, from its package's name on, then a colon and a dotted path to a class or
            function in it, unless the whole file is meant.
        cause: What it means if the fact no longer holds.
        has: Whole statements that the place holds, at any depth; of a tuple, any one will do. `...`
            stands for any one expression, for a whole block, or for a call's remaining arguments.
        digests: For code that the plugin stands in for, where anything new would be skipped: the
            digest of each version of it that has been read. A fault gives the new one.
        parameters: The first ones of a function that the plugin overrides or calls by position.
    """

    place: str
    cause: str
    has: tuple[str | tuple[str, ...], ...] = ()
    digests: str = ""
    parameters: str = ""


class AnyOf:
    """Groups of seams for releases that differ. All the seams of one group must hold.

    If none does, the faults are those of the first group whose first seam holds.
    """

    def __init__(self, *groups: Sequence[Seam]) -> None:
        self.groups = groups


def installed_source(package: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec is not None and spec.origin else None


def check_seams(seams: Iterable[Seam | AnyOf], folders: Mapping[str, Path]) -> list[str]:
    """A sentence for each seam that has moved. Those in a package with no folder are skipped."""
    causes = []
    for seam in seams:
        if isinstance(seam, AnyOf):
            groups = sorted(seam.groups, key=lambda group: bool(check_seams(group[:1], folders)))
            if all(faults := [check_seams(group, folders) for group in groups]):
                causes += faults[0]
            continue
        package, _, rest = seam.place.partition("/")
        if package in folders:
            file, _, path = rest.partition(":")
            node = _find(parse(folders[package] / file), path)
            if fault := ("is gone" if node is None else _fault(node, seam)):
                causes.append(f"{seam.cause} ({seam.place} {fault})")
    return causes


def parse(file: Path) -> ast.Module | None:
    """The file's tree, which the caller must not change; or None if it cannot be read."""
    try:
        return _parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


@lru_cache(maxsize=16)
def _parse(source: bytes) -> ast.Module:
    return ast.parse(source)


def _find(node: ast.AST | None, path: str) -> ast.AST | None:
    for name in filter(None, path.split(".")):
        named = [c for c in getattr(node, "body", ()) if getattr(c, "name", None) == name]
        node = named[-1] if named else None
    return node


def _fault(node: ast.AST, seam: Seam) -> str | None:
    if due := seam.parameters.split():
        found = [a.arg for a in node.args.args] if isinstance(node, ast.FunctionDef) else []
        if found[: len(due)] != due:
            return f"now takes ({', '.join(found)})"
    for choice in seam.has:
        options = (choice,) if isinstance(choice, str) else choice
        patterns = [ast.parse(option).body[0] for option in options]
        if not any(_matches(p, statement) for statement in _statements(node) for p in patterns):
            return f"no longer has `{options[0]}`"
    if seam.digests:
        digest = hashlib.sha256(_spell(node).encode()).hexdigest()[:8]
        if digest not in seam.digests.split():
            return f"has changed, to digest {digest}"
    return None


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.stmt):
        yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _statements(child)


_IGNORED = ("annotation", "returns", "type_comment", "ctx", "kind")


def _parts(node: ast.AST) -> tuple[str, dict[str, Any]]:
    """A node's type and the fields that count, which are the same in every version of Python."""
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return "Assign", {"targets": [node.target], "value": node.value}
    if isinstance(node, ast.JoinedStr):  # an f-string, whose tree changed in Python 3.12
        return "JoinedStr", {}
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _IGNORED}
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    return type(node).__name__, {k: v for k, v in fields.items() if v is not None and v != []}


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if not isinstance(value, ast.AST):
        return ascii(value)
    kind, fields = _parts(value)
    return f"{kind}({','.join(f'{name}={_spell(fields[name])}' for name in sorted(fields))})"


def _is_wildcard(pattern: Any) -> bool:
    if isinstance(pattern, list):
        return len(pattern) == 1 and isinstance(pattern[0], ast.Expr) and _is_wildcard(pattern[0])
    node = pattern.value if isinstance(pattern, ast.Expr) else pattern
    return isinstance(node, ast.Constant) and node.value is ...


def _matches(pattern: Any, found: Any) -> bool:
    if _is_wildcard(pattern):
        return found is not None
    if isinstance(pattern, list) and isinstance(found, list):
        return len(pattern) == len(found) and all(map(_matches, pattern, found))
    if not (isinstance(pattern, ast.AST) and isinstance(found, ast.AST)):
        return type(pattern) is type(found) and pattern == found
    (kind, due), (found_kind, fields) = _parts(pattern), _parts(found)
    if kind != found_kind:
        return False
    if kind == "Call" and "args" in due and _is_wildcard(due["args"][-1]):
        named = [keyword.arg for keyword in due.setdefault("keywords", [])]
        due["args"] = due["args"][:-1]
        fields["args"] = fields.get("args", [])[: len(due["args"])]
        fields["keywords"] = [k for k in fields.get("keywords", []) if k.arg in named]
    if "body" in due and _is_wildcard(due["body"]) and "orelse" not in due:
        fields.pop("orelse", None)
    return due.keys() == fields.keys() and all(_matches(due[name], fields[name]) for name in due)
