"""Gathers the suite's results into a table by backend and capability."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from .. import __version__
from .targets import Target

_PROPERTY = "tokendraw"
_OUTCOMES = ("passed", "failed", "skipped")


class Report:
    """A pytest plugin that stays silent unless a test has a capability."""

    def __init__(self, json_path: str | None) -> None:
        self._json_path = json_path
        self._tests: dict[str, dict[str, Any]] = {}

    @staticmethod
    def enter(item: pytest.Function, target: Target, capability: str) -> None:
        """Have a test counted. The entry travels with its reports, from xdist workers too."""
        entry = {
            "backend": target.label,
            "device": target.device,
            "emulated": target.emulated,
            "unavailable": target.unavailable,
            "capability": capability,
            "rule": item.originalname.removeprefix("test_").replace("_", " "),
        }
        item.user_properties.append((_PROPERTY, entry))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry = dict(report.user_properties).get(_PROPERTY)
        if isinstance(entry, dict) and (report.when == "call" or not report.passed):
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else report.longreprtext
            self._tests[report.nodeid] = {**entry, "outcome": report.outcome, "message": message}

    def summary(self) -> dict[str, Any]:
        backends: dict[str, Any] = {}
        for test_id, test in self._tests.items():
            facts = {key: test[key] for key in ("device", "emulated", "unavailable")}
            backend = backends.setdefault(
                test["backend"], {**facts, "passed": False, "capabilities": {}, "failures": []}
            )
            counts = backend["capabilities"].setdefault(
                test["capability"], dict.fromkeys(_OUTCOMES, 0)
            )
            counts[test["outcome"]] += 1
            if test["outcome"] == "failed":
                details = {key: test[key] for key in ("capability", "rule", "message")}
                backend["failures"].append({"test": test_id, **details})
        for backend in backends.values():
            ran = any(counts["passed"] for counts in backend["capabilities"].values())
            backend["passed"] = ran and not backend["failures"]
        return {"tokendraw": __version__, "backends": backends}

    def pytest_sessionfinish(self) -> None:
        if self._json_path:
            path = Path(self._json_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(self.summary(), indent=2) + "\n", encoding="utf-8")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._tests:
            terminalreporter.section("tokendraw conformance")
            for line in _lines(self.summary()["backends"]):
                terminalreporter.line(line)


def _lines(backends: dict[str, Any]) -> Iterator[str]:
    ran = {name: backend for name, backend in backends.items() if not backend["unavailable"]}
    capabilities = sorted({name for backend in ran.values() for name in backend["capabilities"]})
    table = [["capability", *ran]]
    for capability in capabilities:
        cells = [_cell(backend["capabilities"].get(capability)) for backend in ran.values()]
        table.append([capability, *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table if ran else ():
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    for name, backend in backends.items():
        if backend["unavailable"]:
            yield f"{name}: not tested: {backend['unavailable']}"
            continue
        verdict = "FAILED" if backend["failures"] else "passed" if backend["passed"] else "skipped"
        caveat = " (an emulation at reduced sizes, not the hardware)" * backend["emulated"]
        yield f"{name}: {verdict} on {backend['device']}{caveat}"
        for rule in dict.fromkeys(failure["rule"] for failure in backend["failures"]):
            yield f"  broken rule: {rule}"


def _cell(counts: dict[str, int] | None) -> str:
    if counts is None:
        return "-"
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
