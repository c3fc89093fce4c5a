"""The interpreter accepts code that Triton's compiler refuses, so these compile it, with no GPU."""

import json
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tokendraw.backends.cuda.runtime.variants import KERNELS

SCRIPT = Path(__file__).with_name("compile_variants.py")
SLICED = {name for name in KERNELS if name.startswith("slice_")}


@pytest.mark.parametrize(
    ("config", "target", "kernels"),
    [
        ("usual", "sm_80", {"draw", "commit"}),
        ("plain", "sm_90", {"draw", "commit", "self_test"}),
        ("featured", "sm_90", set(KERNELS) - SLICED - {"self_test"}),
        ("sliced", "sm_90", SLICED),
        ("marked", "sm_90", {"prepare", "draw", "commit"}),
        ("usual", "gfx942", {"draw", "commit", "self_test"}),
        ("featured", "gfx942", set(KERNELS) - SLICED - {"self_test"}),
    ],
)
def test_variants_compile_without_float_atomics(fresh_python, config, target, kernels):
    built = json.loads(fresh_python(SCRIPT, config, target).splitlines()[-1])
    assert {variant["kernel"] for variant in built.values()} >= kernels
    for name, variant in built.items():
        assert (variant["target"], variant["bytes"] > 0) == (target, True), name
        assert not variant["float_atomics"], f"{name} would round by the order of arrival"
    assert any(variant["inline_assembly"] for variant in built.values()) == ("sm" in target)
