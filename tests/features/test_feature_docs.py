import re
from pathlib import Path

import pytest

from tokendraw.interface.features import FEATURES, ORDERS
from tokendraw.interface.params import DEFAULTS

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / f"{name}.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["features", "masks", "watermark", "speculation"])
def test_the_examples_on_a_page_run(name):
    blocks, namespace = re.findall(r"```python\n(.*?)```", page(name), re.S), {}
    assert blocks
    for number, block in enumerate(blocks):
        exec(compile(block, f"{name}.md, block {number}", "exec"), namespace)


def test_every_feature_and_setting_is_documented():
    assert [name for name in (*FEATURES, *DEFAULTS) if f"`{name}`" not in page("features")] == []


def test_the_documented_orders_are_the_real_ones():
    for name, stages in ORDERS.items():
        assert f"| `{name}` | {', '.join(stages)} |" in page("features")
