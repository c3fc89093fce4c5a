"""docs/settings.md says what the table of settings and the dialects say."""

from pathlib import Path

from tokendraw.interface.dialects import DIALECTS
from tokendraw.interface.dialects.refusals import LACKING
from tokendraw.interface.params import SETTINGS

PAGE = (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")


def _row(*cells):
    return "| " + " | ".join(cells) + " |\n"


def ranges():
    rows = ""
    for name, setting in SETTINGS.items():
        default = {None: "None", (): "Empty"}.get(setting.default) or f"{setting.default:g}"
        needs = [f"`{other}`" for other in (setting.feature, *setting.needs) if other]
        rows += _row(f"`{name}`", default, setting.rule.text, ", ".join(needs))
    return rows


def names():
    def cell(name, dialect):
        if name not in dialect.fields:
            return ""
        default = f" ({dialect.defaults[name]:g})" if name in dialect.defaults else ""
        return f"`{dialect.fields[name].name}`{default}"

    cells = {name: [cell(name, dialect) for dialect in DIALECTS.values()] for name in SETTINGS}
    return "".join(_row(f"`{name}`", *row) for name, row in cells.items() if any(row))


def test_the_page_gives_each_settings_default_and_range():
    assert f"---|\n{ranges()}\n" in PAGE, f"the table should be:\n{ranges()}"


def test_the_page_gives_each_settings_name_and_default_in_each_dialect():
    assert _row("Setting", *(f"`{name}`" for name in DIALECTS)) in PAGE
    assert f"---|\n{names()}" in PAGE, f"the table should be:\n{names()}"


def test_the_page_names_every_option_that_is_refused():
    assert [name for name in LACKING if f"`{name}`" not in PAGE] == []
