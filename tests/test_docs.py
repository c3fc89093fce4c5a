"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if EXAMPLE.search(text)])
def test_a_pages_examples_run_from_top_to_bottom(name, tmp_path, monkeypatch):
    text, module = PAGES[name], ModuleType("page")
    if "\nimport jax\n" in text:
        pytest.importorskip("jax")  # it needs a newer Python than tokendraw does
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count("\n", 0, example.start(1))  # tracebacks point at the page
        exec(compile(lines_above + example[1], ROOT / name, "exec"), vars(module))


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_links_lead_somewhere(name):
    page, broken = ROOT / name, []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", PAGES[name])):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
