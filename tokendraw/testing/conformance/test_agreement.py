import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies

from .. import recipes
from ..recipes import MEDIUM, SMALL

pytestmark = pytest.mark.tokendraw_capability("agreement")

_LOGITS = strategies.one_of(
    strategies.integers(-3, 3).map(float),
    strategies.floats(-8, 8, width=32, allow_subnormal=False),
    strategies.sampled_from([-math.inf, -0.0, math.inf, math.nan, 3e38, -3e38]),
)
_EXTREME_ROWS = strategies.fixed_dictionaries(
    {
        "logits": strategies.dictionaries(
            strategies.integers(0, SMALL - 1), _LOGITS, min_size=1, max_size=8
        ),
        "rest": strategies.sampled_from([-math.inf, 0.0, -2.0]),
        "temperature": strategies.sampled_from([1.0, 0.5, 2.0, 0.0, 0.1, 30.0, 1e-30, 1e30]),
        "top_k": strategies.integers(-1, 6) | strategies.integers(0, SMALL + 1),
        "top_p": strategies.integers(0, 20).map(lambda n: 1 - n / 20),
        "min_p": strategies.sampled_from([0.0, 0.01, 0.2, 0.5, 1.0]),
        "seed": strategies.integers(-(2**63), 2**64 - 1),
        "step": strategies.integers(0, 2**31 - 1),
        "sample_index": strategies.integers(0, 2**31 - 1),
    }
)
# Most of those have a clear winner, which hides a cut that is one token off. These have none.
_LEVEL = {"logits": {}, "rest": 0.0, "temperature": 1.0, "top_p": 1.0, "min_p": 0.0}
_CLOSE_ROWS = strategies.builds(
    lambda top_k, seed: _LEVEL | {"top_k": top_k, "seed": seed, "step": 0, "sample_index": 0},
    strategies.integers(2, 4),
    strategies.integers(0, 999),
)


def test_tokens_equal_the_references_on_generated_cases(subject):
    row = _EXTREME_ROWS if subject.target.emulated else _CLOSE_ROWS | _EXTREME_ROWS

    @settings(
        max_examples=subject.size(300, emulated=15),
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.lists(row, min_size=1, max_size=subject.size(3, emulated=2)))
    def agrees(rows):
        by_name = {name: [row[name] for row in rows] for name in rows[0]}
        logits = [
            recipes.row({**dict.fromkeys(range(SMALL), rest), **chosen})
            for chosen, rest in zip(by_name.pop("logits"), by_name.pop("rest"), strict=True)
        ]
        subject.expect_reference(torch.stack(logits), **by_name)

    agrees()


@pytest.mark.parametrize("recipe", ["flat", "tied", "sparse"])
def test_tokens_equal_the_references_on_hard_logits(subject, recipe):
    rows = subject.size(110, emulated=7, accelerator=1024)
    logits = recipes.RECIPES[recipe](rows, MEDIUM)
    subject.expect_reference(logits, **recipes.mixed_settings(rows))


def test_near_ties_are_rare_on_a_models_logits(subject):
    rows = subject.size(512, emulated=11, accelerator=1024)
    logits = recipes.model_like(rows, MEDIUM).to(subject.device, subject.model_dtype)
    near_ties = []
    for turn in range(subject.size(1, emulated=1, accelerator=8)):
        near_ties += subject.expect_reference(logits, **recipes.mixed_settings(rows, turn * rows))
    assert len(near_ties) <= 1, "the contract allows fewer than 1 in 100,000"


@pytest.mark.parametrize("vocab_size", [1, 63, 50_257, 151_936, 262_144])
def test_every_vocabulary_size_agrees_with_the_reference(subject, vocab_size):
    rows = subject.size(11, emulated=2, accelerator=44)
    logits = recipes.model_like(rows, vocab_size)
    logits[-1, -1] = logits[-1].max() + 9  # the last column is where a loop's bound shows
    subject.expect_reference(logits.to(subject.model_dtype), **recipes.mixed_settings(rows))


@pytest.mark.parametrize("recipe", ["flat", "tied"])
def test_wide_cuts_in_a_large_vocabulary_agree_with_the_reference(subject, recipe):
    vocab_size = subject.size(50_257, emulated=MEDIUM, accelerator=151_936)
    copies = subject.size(4, emulated=1)
    logits = recipes.RECIPES[recipe](3 * copies, vocab_size).to(subject.model_dtype)
    subject.expect_reference(
        logits,
        temperature=4.0,
        top_k=[vocab_size // 3, 0, vocab_size // 2] * copies,
        top_p=[1.0, 0.3, 0.1] * copies,
    )
