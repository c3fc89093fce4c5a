import json
from pathlib import Path

import pytest
from cuda_engine import FEATURES, config

from tokendraw.interface.config import dtype_name

SCRIPT = Path(__file__).with_name("warm_then_mix.py")


@pytest.mark.cuda
@pytest.mark.parametrize("name", FEATURES)
def test_warmup_compiles_what_it_reports_and_nothing_compiles_later(fresh_python, name):
    """In a process of its own, where no other test has loaded a kernel that warm-up forgot."""
    seen = json.loads(fresh_python(SCRIPT, name).splitlines()[-1])
    reported = [f"triton: {variant.partition('[')[0]}_kernel" for variant in seen["reported"]]
    assert sorted(seen["warming"]) == sorted([*reported, "triton: self_test_kernel"])
    assert seen["later"] == []


def test_only_the_listed_dtypes_and_float32_are_warmed():
    pytest.importorskip("triton")
    from tokendraw.backends.cuda.runtime.variants import variants

    listed = variants(config("plain")).values()
    assert {dtype_name(v.dtype) for v in listed if v.dtype} == {"bfloat16", "float32"}
    assert len({str(variant) for variant in listed}) == len(listed)
