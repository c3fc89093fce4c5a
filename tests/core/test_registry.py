import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import tokendraw
from tokendraw import Backend, BackendError, BackendWarning, SamplerConfig
from tokendraw.backends.reference.sampler import ReferenceSampler
from tokendraw.registry import discovery, selection

BUILT_IN = {"reference", "portable", "cpu", "cuda", "gaudi"}
CONFIG = SamplerConfig(vocab_size=8)
PLUGIN = """
import tokendraw

@tokendraw.hookimpl
def tokendraw_backends():
    return [tokendraw.Backend(
        name=__name__, device_types=["cpu"], priority=90, probe=lambda device: None, create=print
    )]
"""


@pytest.fixture(autouse=True)
def _fresh_registry(monkeypatch):
    monkeypatch.setattr(discovery, "_registry", discovery.Registry())
    monkeypatch.setattr(selection, "_warned", {})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a module as a package with a `tokendraw` entry point."""
    modules = []

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        (metadata := tmp_path / f"{name}-1.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[tokendraw]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        modules.append(name)

    yield install
    for name in modules:
        sys.modules.pop(name, None)


def acme(**changes):
    usual = {"name": "acme", "device_types": ["cpu"], "priority": 90, "create": ReferenceSampler}
    return Backend(**{**usual, "probe": lambda device: None, **changes})


def plugin(*backends, hook=None):
    return SimpleNamespace(tokendraw_backends=tokendraw.hookimpl(hook or (lambda: list(backends))))


def names():
    return [backend.name for backend in tokendraw.list_backends()]


def fail(*_):
    raise OSError("no driver")


def test_the_built_in_backends_are_listed_by_priority():
    assert [name for name in names() if name in BUILT_IN][-2:] == ["portable", "reference"]
    assert set(names()) >= BUILT_IN
    assert tokendraw.plugin_errors() == {}


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", "cpu"), ("cpu:0", "cpu"), (torch.device("cpu"), "cpu"), ("meta", "portable")],
)
def test_a_device_gets_its_own_backend_or_else_portable_without_a_warning(device, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", BackendWarning)
        assert tokendraw.select_backend(device).name == name


def test_a_registered_backend_wins_by_priority_until_it_is_unregistered():
    tokendraw.register(low := plugin(acme(name="low", priority=1)))
    assert tokendraw.select_backend("cpu").name == "cpu"
    tokendraw.register(high := plugin(acme()))
    tokendraw.register(high)
    sampler = tokendraw.create_sampler("cpu:0", CONFIG)
    assert isinstance(sampler, ReferenceSampler)
    assert (sampler.device, sampler.config) == (torch.device("cpu"), CONFIG)
    tokendraw.unregister(high)
    tokendraw.unregister(low)
    assert not {"acme", "low"} & set(names())
    with pytest.raises(ValueError, match="not a registered plugin"):
        tokendraw.unregister(high)


def test_the_argument_forces_a_backend_and_outranks_the_variable(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "portable")
    assert tokendraw.select_backend("cpu").name == "portable"
    assert tokendraw.select_backend("cpu", backend="reference").name == "reference"
    monkeypatch.setenv("TOKENDRAW_BACKEND", " ")
    assert tokendraw.select_backend("cpu").name == "cpu"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"probe": lambda device: "run: pip install acme"}, "run: pip install acme"),
        ({"probe": fail}, "its probe raised OSError: no driver"),
        ({"probe": lambda device: sys.exit(3)}, "its probe raised SystemExit"),
        ({"probe": lambda device: True}, "its probe returned True"),
        ({"dtypes": ["float32"]}, "does not support float16, bfloat16"),
    ],
)
def test_an_unavailable_backend_warns_once_if_passed_over_and_raises_if_forced(changes, reason):
    tokendraw.register(plugin(acme(**changes)))
    with pytest.warns(BackendWarning, match=f"falling back to backend 'cpu'.*{reason}") as caught:
        chosen = [tokendraw.select_backend("cpu", CONFIG).name for _ in range(3)]
    assert (chosen, len(caught)) == (["cpu"] * 3, 1)
    with pytest.raises(BackendError, match=f"'acme' is unavailable on cpu: .*{reason}"):
        tokendraw.create_sampler("cpu", CONFIG, backend="acme")


def test_a_backend_is_refused_for_a_feature_that_it_lacks_or_another_device():
    tokendraw.register(plugin(acme(features=["bias"])))
    config = SamplerConfig(vocab_size=8, features=["bias", "dry"])
    with pytest.raises(BackendError, match="does not support dry,"):
        tokendraw.create_sampler("cpu", config, backend="acme")
    with pytest.raises(BackendError, match="it runs on cpu, not on meta"):
        tokendraw.create_sampler("meta", CONFIG, backend="acme")


def test_an_unknown_name_lists_the_choices_and_says_where_it_came_from(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "cdua")
    with pytest.raises(BackendError, match=r"'cdua' \(from TOKENDRAW_BACKEND\); choose from.*cuda"):
        tokendraw.sample(torch.zeros(1, 4))


def test_a_device_that_is_absent_gives_each_backends_reason():
    with pytest.raises(BackendError, match=r"cuda:99 \(cuda: .+; portable: .+; reference: "):
        tokendraw.create_sampler("cuda:99", CONFIG)


@pytest.mark.parametrize(
    ("device", "config", "message"), [("gpu", CONFIG, "device='gpu'"), ("cpu", 8, "SamplerConfig")]
)
def test_a_bad_device_or_config_is_a_value_error(device, config, message):
    with pytest.raises(ValueError, match=message):
        tokendraw.create_sampler(device, config)


def test_an_emulation_is_used_only_by_its_own_name():
    stand_in = acme(name="acme-emulated")
    tokendraw.register(plugin(acme(device_types=["xpu"], emulation=stand_in)))
    assert tokendraw.select_backend("cpu").name == "cpu"
    assert tokendraw.select_backend("cpu", backend="acme-emulated") is stand_in


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (plugin(acme(), acme(name="cpu")), "'cpu' is taken by plugin 'tokendraw.cpu'"),
        (plugin(acme(), acme()), "'acme' is taken"),
        (plugin(acme(name="cuda-emulated")), "'cuda-emulated' is taken"),
        (plugin(acme(interface_version=99)), "needs interface version 99.*upgrade tokendraw"),
        (plugin(hook=fail), "OSError: no driver"),
        (plugin(hook=lambda: acme()), "not a list of Backend"),
        (plugin(hook=lambda device: []), "device"),
        (SimpleNamespace(tokendraw_backends=lambda: [acme()]), "@tokendraw.hookimpl"),
        (SimpleNamespace(tokendraw_backend=tokendraw.hookimpl(lambda: [acme()])), "unknown hook"),
    ],
)
def test_a_refused_plugin_says_why_and_leaves_nothing_behind(refused, message):
    before = names()
    with pytest.raises(BackendError, match=message):
        tokendraw.register(refused)
    assert names() == before
    tokendraw.register(plugin(acme()))


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "two words"},
        {"device_types": "cpu"},
        {"device_types": []},
        {"dtypes": ["bfloat16"]},
        {"priority": "high"},
        {"probe": None},
        {"emulation": "cpu"},
    ],
    ids=str,
)
def test_a_malformed_backend_names_its_field(changes):
    with pytest.raises(ValueError, match=f"^{next(iter(changes))}"):
        acme(**changes)


def test_an_entry_point_is_discovered(install):
    install("vendor", PLUGIN)
    assert tokendraw.select_backend("cpu").name == "vendor"


def test_a_plugin_may_register_another_as_it_is_imported(install):
    install("outer", f"{PLUGIN}\nimport inner\ntokendraw.register(inner)")
    install("inner", PLUGIN)
    assert names()[:2] == ["inner", "outer"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import missing_runtime", "failed to import: ModuleNotFoundError"),
        ("raise SystemExit(1)", "failed to import: SystemExit"),
        (PLUGIN.replace("__name__", "'cpu'"), "'cpu' is taken"),
    ],
    ids=["import", "exit", "duplicate"],
)
def test_a_broken_plugin_is_reported_once_and_harms_no_other(install, source, reason):
    install("broken", source)
    install("vendor", PLUGIN)
    with pytest.warns(BackendWarning, match=reason) as caught:
        assert set(names()) == set(names()) >= BUILT_IN | {"vendor"}
    assert len(caught) == 1
    assert reason in tokendraw.plugin_errors()["broken"]
    with pytest.raises(BackendError, match=reason):
        tokendraw.select_backend("cpu", backend="broken")


def test_an_interrupted_discovery_is_taken_up_again(install, monkeypatch):
    install("vendor", f"import os\nif 'INTERRUPT' in os.environ: raise KeyboardInterrupt{PLUGIN}")
    monkeypatch.setenv("INTERRUPT", "1")
    with pytest.raises(KeyboardInterrupt):
        names()
    monkeypatch.delenv("INTERRUPT")
    assert sorted(name for name in names() if name in {"vendor", "cpu"}) == ["cpu", "vendor"]


def test_no_thread_sees_a_half_finished_discovery(install):
    install("slow", f"import time\ntime.sleep(0.2){PLUGIN}")  # lets the other threads arrive
    together = threading.Barrier(8)

    def look(_):
        together.wait()
        return names()

    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(look, range(8)))
    assert all(listed.count("slow") == 1 for listed in seen)


def test_listing_probes_nothing_and_selecting_probes_only_for_its_device():
    probed = []
    tokendraw.register(plugin(acme(device_types=["meta"], probe=probed.append)))
    names()
    tokendraw.select_backend("cpu")
    assert probed == []
    tokendraw.select_backend("meta")
    assert probed == [torch.device("meta")]
