from pathlib import Path

import pytest

import tokendraw  # noqa: F401  (so that the marker skips this where jax is missing)


@pytest.mark.jax
def test_any_sharding_gives_the_same_bits_gathers_no_row_and_loads_no_torch(fresh_python):
    assert "the same bits" in fresh_python(Path(__file__).with_name("on_a_mesh.py"))
