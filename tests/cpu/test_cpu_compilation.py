"""The probe, warm-up and the disk cache."""

import ast
import json
import os
import random
import shutil
import subprocess
import sys
from enum import EnumMeta
from importlib import import_module
from importlib.util import resolve_name
from inspect import getmodule, ismodule
from pathlib import Path

import numba
import pytest
import torch
from numba.core import event

import tokendraw
from tokendraw import Batch, SamplerConfig
from tokendraw.backends.cpu import cache, tokendraw_backends, variants
from tokendraw.backends.cpu.slices import entry
from tokendraw.backends.portable import PortableSampler
from tokendraw.interface.batch import OPTIONAL_SETTINGS

# Loads one reader, the quickest variant to compile, and says whether that took the compiler.
LOAD_READER = """
import json, torch
from numba.core import event
from tokendraw.backends.cpu import variants
from tokendraw.backends.cpu.kernels.records import Row
from tokendraw.backends.cpu.simd.structs import address
with event.install_recorder("numba:run_pass") as passes:
    reader = variants.reader(torch.float32)
logits, staging, maxima = torch.arange(100.0), torch.empty(64), torch.empty(64)
row = Row(logits=logits.data_ptr(), stride=1, vocab_size=100, groups=2)
row.opened, row.maxima = staging.data_ptr(), maxima.data_ptr()
reader.scan.ctypes(address(row))
assert maxima[:2].tolist() == [63, 99]
print(json.dumps(bool(passes.buffer)))
"""


def probe():
    return tokendraw_backends()[0].probe(torch.device("cpu"))


def test_the_probe_gives_the_cause_and_the_cure(monkeypatch):
    assert probe() is None
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert "unset NUMBA_DISABLE_JIT" in probe()
    monkeypatch.setattr(numba, "version_info", numba.version_info._replace(short=(0, 60)))
    assert "too old" in probe()
    monkeypatch.setitem(sys.modules, "numba", None)
    assert "ModuleNotFoundError" in probe()
    assert "pip install" in probe()


def test_a_numba_that_fails_to_compile_is_named_with_the_cure(monkeypatch):
    def never_cached(address: int) -> int:
        return address

    monkeypatch.delattr(numba.core.compiler_machinery.PassManager, "finalize")
    with pytest.raises(tokendraw.BackendError, match=r"numba \d.*TOKENDRAW_BACKEND=portable"):
        cache.compile_cached(numba.cfunc, never_cached, "never_cached")


def test_a_numba_that_is_too_new_for_our_pipeline_compiles_by_its_own(tmp_path):
    code = """
import sys, numba, torch, tokendraw
numba.version_info = numba.version_info._replace(short=(9, 0))
sys.modules["tokendraw.backends.cpu.simd.compiler"] = None  # as if the internals had moved
torch.manual_seed(0)
logits, settings = torch.randn(40, 300), {"top_k": 30, "top_p": 0.8, "seed": range(40), "step": 0}
ours, due = (tokendraw.sample(logits, **settings, backend=name) for name in ("cpu", "reference"))
assert torch.equal(ours.tokens, due.tokens)
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}  # quicker
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_warmup_loads_the_listed_dtypes_and_nothing_compiles_afterwards():
    variants.reader.cache_clear()
    variants.kernel.cache_clear()
    variants.stage.cache_clear()
    config = SamplerConfig(vocab_size=200, max_requests=9, dtypes=[torch.bfloat16])
    sampler = tokendraw.create_sampler("cpu", config, backend="cpu")
    kernels = "resolve", "commit", "admit_requests"
    assert sampler.warmup().variants == (*kernels, "scan[bfloat16]", "scan[float32]")
    assert variants.stage.cache_info().currsize == 0
    assert variants.reader.cache_info().currsize == 2

    choose = random.Random(0).choice
    # numba takes this lock to compile, and also to load from its cache.
    with event.install_recorder("numba:compiler_lock") as compilations:
        for _ in range(300):
            rows, offset, stride = choose(range(10)), choose(range(3)), choose((1, 2))
            logits = torch.zeros(rows, 403, dtype=choose(config.dtypes))[:, offset::stride]
            settings = {
                name: choose((None, torch.ones(9, dtype=dtype), torch.zeros(9, dtype=dtype)))
                for name, dtype in OPTIONAL_SETTINGS.items()
            }
            seed = choose((torch.arange(9), torch.ones(9, 2, dtype=torch.int32)))
            slots = torch.arange(rows)
            sampler.sample(logits, Batch(slots=slots, steps=slots, seed=seed, **settings)).check()
        assert compilations.buffer == []
        variants.reader(torch.float16)
        assert compilations.buffer != []


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({"features": ["grammar"]}, {"edit", "read_edited"}),
        ({"features": ["penalties"]}, {"admit", "edit", "read_edited", "append"}),
        ({"features": ["logprobs"]}, {"admit", "logprobs"}),
        (
            {"features": ["logprobs"], "logprobs_mode": "processed"},
            {"admit", "logprobs", "support"},
        ),
        ({"features": ["masks"]}, {"support", "masks", "find_masks"}),
        ({"features": ["speculation"]}, {"accept"}),
    ],
)
def test_a_feature_adds_only_its_own_variants(options, added):
    config = SamplerConfig(vocab_size=9, max_requests=1, dtypes=[torch.float32], **options)
    report = tokendraw.create_sampler("cpu", config, backend="cpu").warmup()
    assert set(report.variants) == {"resolve", "commit", "admit_requests", "scan[float32]"} | added


def test_a_watermark_with_its_own_function_is_left_to_torch():
    watermark = tokendraw.Watermark(key=1, prf=lambda key, contexts, tokens: tokens / 10)
    config = SamplerConfig(vocab_size=9, max_requests=1, watermark=watermark)
    assert isinstance(tokendraw.create_sampler("cpu", config, backend="cpu"), PortableSampler)


def sources_of(module):
    """The package's modules that `module` takes code or constants from."""
    for node in ast.walk(ast.parse(Path(module.__file__).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("tokendraw") for alias in node.names)
        if not isinstance(node, ast.ImportFrom):
            continue
        base = resolve_name("." * node.level + (node.module or ""), module.__package__)
        for alias in node.names if base.startswith("tokendraw") else ():
            value = getattr(import_module(base), alias.name)
            # Kernels take only constants from the interface, so its other imports do not count.
            constant = alias.name.isupper() or isinstance(value, EnumMeta)
            if constant or ".cpu." in module.__name__:
                yield value if ismodule(value) else import_module(base)


def test_the_cache_watches_all_that_a_kernel_imports_and_little_else():
    compiled = [source for source, _ in (*variants._KERNELS.values(), *variants._STAGES.values())]
    waiting, reached = [entry, *map(getmodule, [*compiled, variants.reader_source])], set()
    while waiting:
        if (module := waiting.pop()) not in reached:
            reached.add(module)
            waiting += sources_of(module)
    needed = {Path(module.__file__) for module in reached}
    hashed = set(cache.hashed_files())
    assert needed - hashed == set()
    assert {file.name for file in hashed - needed} == {"__init__.py", "operations.py"}


@pytest.fixture
def package(tmp_path):
    """A copy of tokendraw with nothing cached."""
    source, ignore = Path(tokendraw.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "tokendraw", ignore=ignore)


def compiles_in_new_process(package):
    home = package.parent / "home"
    environment = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-c", LOAD_READER]
    done = subprocess.run(
        command, cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_cache_serves_a_new_process_until_any_kernel_file_changes(package):
    assert compiles_in_new_process(package)
    with (package / "interface/call.py").open("a") as file:
        file.write("EDITED = True\n")
    assert not compiles_in_new_process(package)
    with (package / "backends/cpu/simd/lanes.py").open("a") as file:
        file.write("EDITED = True\n")
    assert compiles_in_new_process(package)


def test_it_runs_from_a_read_only_package_whatever_state_the_cache_is_in(package):
    # A file in a folder's place stops root as well, which permissions would not.
    (package / "backends/cpu/kernels/__pycache__").touch()
    home = package.parent / "home"
    assert compiles_in_new_process(package)
    indexes = list(home.rglob("*.nbi"))
    assert indexes

    for index in indexes:
        index.write_bytes(b"I am no index\n")
    assert compiles_in_new_process(package)

    for data in home.rglob("*.nbc"):  # it still unpickles, and its machine code is gone
        content = bytearray(data.read_bytes())
        start = content.index(b"\x7fELF") + 64 if b"\x7fELF" in content else len(content) // 2
        content[start : start + 256] = bytes(256)
        data.write_bytes(content)
    assert compiles_in_new_process(package)
    assert not compiles_in_new_process(package)

    shutil.rmtree(home)
    home.touch()
    assert compiles_in_new_process(package)
