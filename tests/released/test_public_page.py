"""docs/public.md lists all that is public, and the vendors' examples keep to it."""

import ast
import json
import re
from importlib import import_module
from pathlib import Path

from surface import offered, public_names

ROOT = Path(__file__).parents[2]
PUBLIC = set(public_names())  # of "module:name"


def test_every_listed_name_exists():
    for module, _, name in (path.partition(":") for path in PUBLIC):
        assert hasattr(import_module(module), name), f"{module}:{name}"


def test_every_released_name_is_listed():
    for release in Path(__file__).parent.glob("*.json"):
        assert json.loads(release.read_text(encoding="utf-8")).keys() - PUBLIC == {"command line"}


def test_every_dunder_all_is_listed():
    sources = [p for p in ROOT.glob("tokendraw/**/*.py") if "\n__all__" in p.read_text("utf-8")]
    assert sources
    for source in sources:
        module = ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        assert {f"{module}:{name}" for name in offered(import_module(module))} <= PUBLIC


def test_the_vendors_examples_use_public_names_alone():
    guide = (ROOT / "docs" / "backends.md").read_text(encoding="utf-8")
    sources = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    sources += [path.read_text("utf-8") for path in ROOT.glob("examples/acme-backend/*/*.py")]
    used = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tokendraw"):
            used |= {f"{node.module}:{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "tokendraw":
            used.add(f"tokendraw:{node.attr}")
    assert "tokendraw.interface.row_requests:RowRequests" in used
    assert used - PUBLIC == set()
