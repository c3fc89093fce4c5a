import ast
import re
from pathlib import Path

import pytest
import torch

import tokendraw
from tokendraw.interface import noise

ROOT = Path(__file__).parents[2]


def _is_public(module, name):
    page = (ROOT / "docs" / "public.md").read_text(encoding="utf-8")
    short = re.escape(module.removeprefix("tokendraw."))
    cells = re.findall(rf"^\| `{short}` \| (.*?) \|", page, re.MULTILINE)
    return not name.startswith("_") and any(cell == "All" or f"`{name}`" in cell for cell in cells)


@pytest.mark.parametrize("folder", ["jax", "backends/jax"])
def test_it_is_built_on_public_names_alone(folder):
    used = set()
    for source in (ROOT / "tokendraw" / folder).glob("*.py"):
        for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("tokendraw") for alias in node.names), source
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= 1, f"{source} reaches out of its package"
                if not node.level and node.module.startswith("tokendraw"):
                    used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert not node.attr.startswith("_") or node.attr in ("_replace", "__name__")
    assert used and {name for name in used if not _is_public(*name)} == set()
    assert not _is_public("tokendraw.interface.call", "admit_call")


def test_sampling_and_probing_do_not_import_jax(fresh_python):
    code = (
        "import sys, torch, tokendraw\n"
        "(backend,) = (b for b in tokendraw.list_backends() if b.name == 'jax')\n"
        "tokendraw.probe_backend(backend, 'cpu')\n"
        "assert tokendraw.select_backend('cpu').name != 'jax'\n"
        "tokendraw.sample(torch.eye(2), backend='portable')\n"
        "print(*sys.modules)"
    )
    assert "jax" not in fresh_python("-c", code).split()


@pytest.mark.jax
def test_its_constants_and_ranges_are_the_librarys():
    import numpy as np

    from tokendraw.jax import arguments, records
    from tokendraw.jax import noise as own

    for name in ("PHILOX_ROUNDS", "PHILOX_MULTIPLIERS", "PHILOX_KEY_STEPS", "MIX_MULTIPLIERS"):
        assert np.array_equal(getattr(own, name), getattr(noise, name))
    assert all(getattr(records, status.name) == status for status in tokendraw.Status)
    for name, (dtype, default, low, high) in arguments.SETTINGS.items():
        if dtype is np.float32:
            assert getattr(tokendraw.SamplingParams(), name) == default
            for edge, outwards in (low, -np.inf), (high, np.inf):
                tokendraw.SamplingParams(**{name: edge})
                with pytest.raises(ValueError):
                    tokendraw.SamplingParams(**{name: np.nextafter(edge, outwards)})


@pytest.mark.jax
def test_nothing_is_compiled_after_warmup(xla_compiles):
    config = tokendraw.SamplerConfig(vocab_size=100, max_requests=50)
    sampler = tokendraw.create_sampler("cpu", config, backend="jax")
    sampler.warmup()
    xla_compiles.clear()
    for rows in range(1, 51, 7):
        slots = torch.arange(rows)
        batch = tokendraw.Batch(slots=slots, steps=slots, seed=slots, top_k=slots.int())
        sampler.sample(torch.zeros(rows, 100 + rows, dtype=config.dtypes[rows % 3]), batch).check()
    assert xla_compiles == []
