"""This file's name sorts first, since any earlier test would compile what a warm-up forgot."""

import random

import pytest
import torch

from ... import SampleResult, WarmupReport
from .. import recipes
from ..compilers import compilations
from ..layouts import LAYOUTS
from ..recipes import MEDIUM, SMALL

pytestmark = pytest.mark.tokendraw_capability("warm-up")


def test_nothing_is_compiled_after_warmup(subject):
    vocab_size, most_rows = subject.size((MEDIUM, 48), emulated=(SMALL, 2))
    sampler = subject.create(vocab_size, max_requests=most_rows, dtypes=[subject.model_dtype])
    report = sampler.warmup()
    assert isinstance(report, WarmupReport)
    assert report.seconds >= 0
    assert all(isinstance(variant, str) for variant in report.variants)

    dice = random.Random(0)
    layouts = list(LAYOUTS.values())
    with compilations() as compiled:
        for turn in range(subject.size(60, emulated=4)):
            # Compilers specialise on sizes of 1 and on multiples of 16.
            rows = min(most_rows, dice.choice([1, 1, 2, 3, 16, 17, 32, 48]))
            logits = recipes.model_like(rows, vocab_size, turn)
            logits = logits.to(subject.device, dice.choice(sampler.config.dtypes))
            settings = recipes.mixed_settings(rows, turn)
            batch = subject.batch(
                rows, **{k: v for k, v in settings.items() if dice.random() < 0.7}
            )
            if dice.random() < 0.5:
                batch = subject.with_split_seeds(batch)
            out = SampleResult.empty(rows, subject.device) if dice.random() < 0.5 else None
            sampler.sample(layouts[turn % len(layouts)](logits), batch, out=out).check()
    assert not compiled, f"compiled after warm-up: {compiled}"


def test_warmup_changes_no_token_and_no_random_state(subject):
    logits = recipes.flat(2, SMALL).to(subject.device)
    sampler = subject.create(SMALL, max_requests=2, dtypes=[torch.float32])
    state = torch.get_rng_state()
    sampler.warmup()
    assert torch.equal(torch.get_rng_state(), state)
    assert sampler.sample(logits, subject.batch(2)).tokens.tolist() == subject.tokens(logits)
