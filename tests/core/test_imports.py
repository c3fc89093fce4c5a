"""What may import what: at start-up, and among the package's own layers."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tokendraw

PACKAGE = Path(tokendraw.__file__).parent
BACKENDS = sorted(path.parent.name for path in PACKAGE.glob("backends/*/__init__.py"))

LAYERS = {
    "interface": ["interface"],
    "registry": ["interface", "registry"],
    "requests": ["interface", "registry", "requests"],
    **{f"backends/{b}": ["interface", "backends.portable", f"backends.{b}"] for b in BACKENDS},
}
EXCEPTIONS = {
    "backends/gaudi/warmup.py",  # a table's operations are graphs too, so it warms one up
    "integrations/vocab_parallel/sampler.py",  # falls back on portable's slice operations
}


def own_imports(folder):
    """Each file under `folder` with each name that it imports from the package."""
    for path in (PACKAGE / folder).rglob("*.py"):
        package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            names = [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{name}" for name in names]
            for name in names:
                if name.partition(".")[0] == "tokendraw":
                    yield path.relative_to(PACKAGE).as_posix(), f"{name.partition('.')[2]}."


@pytest.mark.parametrize("folder", LAYERS)
def test_a_layer_imports_only_those_below_it(folder):
    allowed, found = tuple(f"{layer}." for layer in LAYERS[folder]), list(own_imports(folder))
    assert found
    assert {path for path, name in found if not name.startswith(allowed)} <= EXCEPTIONS


@pytest.mark.parametrize("folder", ["cli", "integrations", "rl", "watermark"])
def test_no_caller_reaches_into_a_backend(folder):
    found = list(own_imports(folder))
    assert found
    assert {path for path, name in found if name.startswith("backends.")} <= EXCEPTIONS


def test_listing_backends_loads_nothing_heavy(fresh_python):
    code = (
        "import sys, tokendraw\n"
        "tokendraw.SamplingParams(top_p=0.9)\n"
        "assert len(tokendraw.list_backends()) >= 5\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    heavy = {"torch", "triton", "numba", "numpy", "habana_frameworks", "transformers"}
    assert heavy.isdisjoint(fresh_python("-c", code).split())


def test_every_public_name_resolves_and_no_other():
    assert all(hasattr(tokendraw, name) and name in dir(tokendraw) for name in tokendraw.__all__)
    with pytest.raises(AttributeError, match="smaple"):
        _ = tokendraw.smaple
