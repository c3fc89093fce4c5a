"""What is imported at start-up. `lint-imports` holds the package's own layers."""

import pytest

import tokendraw


def test_listing_backends_loads_nothing_heavy(fresh_python):
    code = (
        "import sys, tokendraw\n"
        "tokendraw.SamplingParams(top_p=0.9)\n"
        "assert len(tokendraw.list_backends()) >= 5\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    heavy = {"torch", "triton", "numba", "numpy", "habana_frameworks", "transformers"}
    assert heavy.isdisjoint(fresh_python("-c", code).split())


def test_every_public_name_resolves_and_no_other():
    assert all(hasattr(tokendraw, name) and name in dir(tokendraw) for name in tokendraw.__all__)
    with pytest.raises(AttributeError, match="smaple"):
        _ = tokendraw.smaple
