"""The interpreter accepts code that Triton's compiler refuses, so these compile it, with no GPU."""

import json
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tokendraw.backends.cuda.runtime.variants import KERNELS

SCRIPT = Path(__file__).with_name("compile_variants.py")
SLICED = {name for name in KERNELS if name.startswith("slice_")}


@pytest.mark.parametrize(
    ("config", "capability", "kernels"),
    [
        ("plain", 80, {"draw", "commit"}),
        ("plain", 90, {"draw", "commit"}),
        ("featured", 90, set(KERNELS) - SLICED),
        ("sliced", 90, SLICED),
        ("marked", 90, {"prepare", "draw", "commit"}),
    ],
)
def test_variants_compile_without_float_atomics(fresh_python, config, capability, kernels):
    built = json.loads(fresh_python(SCRIPT, config, capability).splitlines()[-1])
    assert {variant["kernel"] for variant in built.values()} >= kernels
    for name, variant in built.items():
        assert (variant["target"], variant["bytes"] > 0) == (f"sm_{capability}", True), name
        assert not variant["float_atomics"], f"{name} would round by the order of arrival"
