"""The judge of mixed batches excuses rounding, and nothing else."""

from math import log

import pytest
import torch

from tokendraw.testing import oracle
from tokendraw.testing.engine import Engine
from tokendraw.testing.judge import Judge, parts
from tokendraw.testing.subject import Subject
from tokendraw.testing.targets import named_target


@pytest.fixture
def engine():
    return Engine(Subject(named_target("reference")))


def judged(engine, slot, logits, result, **options):
    batch = engine.batch([slot], **options)
    return Judge(engine.config, engine.place(logits, batch), batch).faults(result)


@pytest.mark.parametrize(("gap", "excused"), [(5e-5, True), (3e-4, False)])
def test_a_runner_up_is_excused_only_in_a_near_tie(engine, gap, excused):
    logits = torch.from_numpy(oracle.noise([0, 1], oracle.keys(0))).log() - torch.tensor([0, gap])
    slot = engine.add()
    result = engine.sample([slot], logits.tolist())
    assert result.tokens.tolist() == [0]
    result.tokens.fill_(1)
    assert (not judged(engine, slot, logits.tolist(), result)) == excused


@pytest.mark.parametrize(("setting", "edge"), [("top_p", 0.75), ("epsilon_cutoff", 0.25)])
@pytest.mark.parametrize(("gap", "excused"), [(1e-5, True), (3e-4, False)])
def test_another_support_is_excused_only_at_a_limit(engine, setting, edge, gap, excused):
    logits = [log(3), 0]
    below, above = (engine.add(logprobs=2, **{setting: edge + by}) for by in (-gap, gap))
    result = engine.sample([above], logits)
    assert result.masks.counts != engine.sample([below], logits).masks.counts
    assert (not judged(engine, below, logits, result)) == excused


def test_a_fault_in_any_part_of_a_result_is_found(engine):
    slot, logits = engine.add(logprobs=2, logprob_token_ids=[1], top_p=0.9), [0, 0.5, 1]
    names = parts(engine.sample([slot], logits))
    assert len(names) == 11
    for name in names:
        result = engine.sample([slot], logits)
        part = parts(result)[name]
        part += 1e-3 if part.is_floating_point() else 1
        assert judged(engine, slot, logits, result)[0].startswith(name)


def test_a_verification_that_goes_on_past_a_wrong_draft_is_found(engine):
    slot, drafts = engine.add(), torch.tensor([[1]])
    batch = engine.batch([slot], drafts=drafts)
    result = engine.sampler.verify(engine.place([0], batch), batch)
    assert not judged(engine, slot, [0], result, drafts=drafts)
    result.tokens.fill_(0)
    result.counts.fill_(2)
    assert judged(engine, slot, [0], result, drafts=drafts)
