"""The real source of the engines' releases, and edited copies of it.

`.ci/engine_sources.py .engine-sources` gets them. CI names that folder in ENGINE_SOURCES, and a
test then fails without it. vllm-gaudi is not on PyPI: GAUDI_SOURCE names a checkout's `vllm_gaudi`.
"""

import os
import shutil
from pathlib import Path

import pytest

# What the doctor is due to say of each release's runners.
_STANDALONE = {"V2": "covered", "StandaloneCPUModelRunner": "refused"}
RELEASES = {
    "0.26.0": {"V2": "refused", "V1": "covered"},
    "0.30.0": {"V2": "refused", "V1": "covered"},
    "0.32.0": {"V2": "covered", "V1": "covered"},
    "0.33.0": {"V2": "covered", "V1": "covered"},
    "0.34.0": _STANDALONE,
    "0.35.0": _STANDALONE,
}
SGLANG = ("1.0.1",)


def source_of(package, release):
    named = os.environ.get("ENGINE_SOURCES")
    source = Path(named or Path(__file__).parents[2] / ".engine-sources", release, package)
    if not source.is_dir():
        missing = pytest.fail if named else pytest.skip
        missing(f"needs {package} {release}; run: python .ci/engine_sources.py {source.parents[1]}")
    return source


def vllm_source(release):
    return source_of("vllm", release)


def gaudi_source():
    if "GAUDI_SOURCE" not in os.environ:
        pytest.skip("needs vllm-gaudi's source in GAUDI_SOURCE")
    return Path(os.environ["GAUDI_SOURCE"])


def copy_of(source, folder):
    unread = shutil.ignore_patterns("attention", "core", "engine", "models", "ops", "__pycache__")
    return shutil.copytree(source, folder / source.name, ignore=unread)


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")
