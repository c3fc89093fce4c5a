"""A marker for each backend, and the `backend` fixture.

Every pytest run beside an installed tokendraw loads this module. So it probes nothing until a
test asks, and it leaves alone another project's `backend` fixture, `--backend` option and markers.
"""

from __future__ import annotations

import warnings
from collections.abc import Generator
from types import ModuleType

import pytest

from .. import BackendWarning, list_backends
from .report import Report
from .targets import Target, default_targets, marker_name, named_target

_MARKERS = pytest.StashKey[dict[str, str]]()  # marker -> backend name
_TARGETS = pytest.StashKey[dict[tuple[str, ...], list[Target]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tokendraw")
    group.addoption(
        "--tokendraw-backend",
        action="append",
        metavar="NAME",
        help="test only this backend, and fail if it is unavailable; may be repeated "
        "(also --backend, unless the project has an option of that name)",
    )
    group.addoption(
        "--tokendraw-device", metavar="DEVICE", help="test on this device, not the backend's first"
    )
    group.addoption(
        "--tokendraw-json", metavar="PATH", help="write the conformance summary to this file"
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    parser: pytest.Parser, args: list[str]
) -> Generator[None, object, object]:
    result = yield
    # By now the project has added its own options, and `--backend` is a popular name.
    if _has_backend_flag(args) and _has_backend_flag(parser.parse_known_and_unknown_args(args)[1]):
        parser.getgroup("tokendraw").addoption(
            "--backend", action="append", dest="tokendraw_backend", metavar="NAME"
        )
    return result


def _has_backend_flag(args: list[str]) -> bool:
    return any(str(arg).partition("=")[0] == "--backend" for arg in args)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.stash[_MARKERS], config.stash[_TARGETS] = {}, {}
    config.addinivalue_line("markers", "emulated: runs on a tokendraw backend's emulation")
    config.addinivalue_line(
        "markers",
        "tokendraw_capability(name, optional=False): the test's row in the conformance summary; "
        "if optional, the test runs only on backends that declare this dtype or feature",
    )
    _add_backend_markers(config)
    if not hasattr(config, "workerinput"):  # an xdist worker's results go to its controller
        config.pluginmanager.register(Report(config.getoption("tokendraw_json")))


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):  # a conftest beside it may have registered a backend
        _add_backend_markers(collector.config)


def _add_backend_markers(config: pytest.Config) -> None:
    with warnings.catch_warnings():  # a broken plugin must not fail a run that never uses it
        warnings.simplefilter("ignore", BackendWarning)
        names = [backend.name for backend in list_backends()]
    for name in names:
        if (marker := marker_name(name)) not in config.stash[_MARKERS]:
            config.stash[_MARKERS][marker] = name
            config.addinivalue_line("markers", f"{marker}: needs the tokendraw backend {name!r}")


def _targets(config: pytest.Config) -> list[Target]:
    """The backends of this run, probed once."""
    registered = tuple(backend.name for backend in list_backends())
    if registered not in config.stash[_TARGETS]:
        device = config.getoption("tokendraw_device")
        asked = dict.fromkeys(config.getoption("tokendraw_backend") or ())
        try:
            targets = [named_target(name, device) for name in asked] or default_targets(device)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        config.stash[_TARGETS][registered] = targets
    return config.stash[_TARGETS][registered]


def _backend_markers(node: pytest.Item) -> set[str]:
    return {mark.name for mark in node.iter_markers()} & node.config.stash[_MARKERS].keys()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "tokendraw_backend" not in metafunc.fixturenames:
        return
    _add_backend_markers(metafunc.config)
    wanted = _backend_markers(metafunc.definition)
    cases = []
    for target in _targets(metafunc.config):
        if target.marker in wanted or not wanted:
            names = [target.marker, "emulated"] if target.emulated else [target.marker]
            marks = [getattr(pytest.mark, name) for name in names]
            cases.append(pytest.param(target, id=target.label, marks=marks))
    metafunc.parametrize("tokendraw_backend", cases, indirect=True)


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.config.getoption("tokendraw_backend"):
        _targets(session.config)  # a misspelt name is an error even if no test has the fixture


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Leave out an unavailable backend's tests, but for one that skips with the reason.

    With none, a run of that backend alone would fail for want of tests.
    """
    asked = config.getoption("tokendraw_backend") or ()
    by_backend: dict[str, list[pytest.Item]] = {}
    for item in items:
        absent = [t.name for t in _needed(item) if t.unavailable and t.name not in asked]
        if absent:
            by_backend.setdefault(absent[0], []).append(item)
    left_out = set()
    for tests in by_backend.values():
        reported = (test for test in tests if test.get_closest_marker("tokendraw_capability"))
        left_out |= set(tests) - {next(reported, tests[0])}
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Hold a marked test to its backend even without the fixture."""
    if "tokendraw_backend" not in getattr(item, "fixturenames", ()):
        for target in _needed(item):
            _require(item.config, target)


def _needed(item: pytest.Item) -> list[Target]:
    """The backend that a test's fixture gives it, or else those that it is marked with."""
    if "tokendraw_backend" in getattr(item, "fixturenames", ()):
        target = getattr(getattr(item, "callspec", None), "params", {}).get("tokendraw_backend")
        return [target] if isinstance(target, Target) else []
    markers = _backend_markers(item)
    if not markers or not _imports_tokendraw(getattr(item, "module", None)):
        return []  # `cuda` may be the project's own marker
    names, device = item.config.stash[_MARKERS], item.config.getoption("tokendraw_device")
    return [named_target(names[marker], device) for marker in sorted(markers)]


def _imports_tokendraw(module: ModuleType | None) -> bool:
    origins = (
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        for value in (vars(module).values() if module else ())
    )
    return any(str(origin).partition(".")[0] == "tokendraw" for origin in origins)


def _require(config: pytest.Config, target: Target) -> None:
    if target.unavailable:
        message = f"{target.name} is unavailable: {target.unavailable}"
        if target.name in (config.getoption("tokendraw_backend") or ()):
            pytest.fail(message, pytrace=False)
        pytest.skip(message)


@pytest.fixture
def tokendraw_backend(request: pytest.FixtureRequest) -> Target:
    """The same as `backend`, for projects that have a fixture of that name."""
    target: Target = request.param
    capability = request.node.get_closest_marker("tokendraw_capability")
    if capability:
        Report.enter(request.node, target, capability.args[0])
    _require(request.config, target)
    if capability and capability.kwargs.get("optional") and not target.declares(capability.args[0]):
        pytest.skip(f"{target.name} does not declare {capability.args[0]}")
    return target


@pytest.fixture
def backend(tokendraw_backend: Target) -> Target:
    """Each tokendraw backend in turn: its `name`, its `device` and whether it is `emulated`."""
    return tokendraw_backend
