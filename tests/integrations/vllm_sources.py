"""The real source of vLLM's releases and of vllm-gaudi, and edited copies of it.

`.ci/vllm_sources.py .vllm-sources` gets vLLM's. CI names that folder in VLLM_SOURCES, and a test
then fails without it. vllm-gaudi is not on PyPI: GAUDI_SOURCE names a checkout's `vllm_gaudi`.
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


def vllm_source(release):
    named = os.environ.get("VLLM_SOURCES")
    source = Path(named or Path(__file__).parents[2] / ".vllm-sources", release, "vllm")
    if not source.is_dir():
        missing = pytest.fail if named else pytest.skip
        missing(f"needs vLLM {release}; run: python .ci/vllm_sources.py {source.parents[1]}")
    return source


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
