from pathlib import Path

from tokendraw.interface.features import EXTENSIONS, FEATURES
from tokendraw.interface.orders import ORDERS
from tokendraw.interface.params import DEFAULTS

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / f"{name}.md").read_text(encoding="utf-8")


def test_every_feature_and_setting_is_documented():
    assert [
        name for name in (*FEATURES, *EXTENSIONS, *DEFAULTS) if f"`{name}`" not in page("features")
    ] == []


def test_the_documented_orders_are_the_real_ones():
    for name, stages in ORDERS.items():
        assert f"| `{name}` | {', '.join(stages)} |" in page("features")
