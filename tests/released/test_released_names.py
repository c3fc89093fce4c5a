"""A program that was written for a release works on this tree. Additions are free."""

import json
import pkgutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
import torch
from surface import breaks, current, describe

import tokendraw

RELEASES = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in Path(__file__).parent.glob("*.json")
}
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("version", RELEASES)
def test_every_released_name_takes_what_it_took(version):
    broken = []
    for path, facts in RELEASES[version].items():
        try:
            broken += breaks(path, facts, current(path))
        except (ImportError, AttributeError) as error:
            broken.append(f"{path} is gone: {error}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("version", RELEASES)
def test_a_star_import_gives_what_it_gave(version):
    for module, _, name in (path.partition(":") for path in RELEASES[version] if ":" in path):
        if exported := getattr(import_module(module), "__all__", None):
            assert name in exported, f"{module}.__all__"


def test_sample_takes_the_released_options():
    names = RELEASES["0.1.0"]["tokendraw:SamplingParams"]["fields"] + [
        *("prompt_ids", "output_ids", "grammar_mask", "forced_tokens", "watermark_skip"),
        *("order", "logprobs_mode", "mask_width", "entropy"),
    ]
    logits = torch.tensor([[-torch.inf, 0.0]])
    assert tokendraw.sample(logits, backend="reference", **dict.fromkeys(names)).tokens == 1


def test_the_released_choices_are_still_taken():
    for order in ("vllm", "transformers", "llama.cpp"):
        assert tokendraw.SamplerConfig(vocab_size=2, order=order).order == order
    for mode in ("raw", "temperature", "processed"):
        assert tokendraw.SamplerConfig(vocab_size=2, logprobs_mode=mode).logprobs_mode == mode
    for scope in ("none", "single_turn", "all"):
        assert tokendraw.Watermark(key=1, deduplicate_contexts=scope).deduplicate_contexts == scope
    backends = {backend.name: backend for backend in tokendraw.list_backends()}
    assert backends.keys() >= {"cuda", "cpu", "gaudi", "portable", "reference"}
    for name in ("cuda", "gaudi"):
        assert backends[name].emulation.name == f"{name}-emulated"


def test_the_entry_points_are_where_they_were():
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for target in ("cli:main", "testing.plugin", "integrations.vllm:register"):
        assert f'= "tokendraw.{target}"' in project
        assert pkgutil.resolve_name(f"tokendraw.{target}")
    for extra in ("cuda", "generate", "transformers", "vllm", "check", "dev"):
        assert f"\n{extra} = [" in project


def test_the_pytest_plugin_has_its_options_and_fixtures(pytestconfig):
    for option in ("--tokendraw-backend", "--tokendraw-device", "--tokendraw-json"):
        pytestconfig.getoption(option)  # raises if there is none
    assert {"backend", "tokendraw_backend"} <= vars(
        import_module("tokendraw.testing.plugin")
    ).keys()


def _old(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2, **more: 0, False),
        (lambda a=0, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, True),
        (lambda a, b=2, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
        (5, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, is_break):
    assert bool(list(breaks("f", describe(_old), describe(new)))) == is_break


def test_the_comparison_sees_a_lost_field_base_and_method():
    @dataclass
    class Old(ValueError):
        __module__ = "tokendraw"
        size: int = 1

        def grow(self): ...

    @dataclass
    class New(Exception):
        __module__ = "tokendraw"

    found = "\n".join(breaks("record", describe(Old), describe(New)))
    assert all(part in found for part in ("bases was", "fields was", "grow is gone"))
