from dataclasses import fields

import pytest
import torch

from ... import Batch, Sampler, SampleResult, Status
from .. import recipes
from ..recipes import SMALL, row

pytestmark = pytest.mark.tokendraw_capability("protocol")


def test_a_sampler_meets_the_protocol(subject):
    sampler = subject.sampler(SMALL)
    assert isinstance(sampler, Sampler)
    assert (sampler.device, sampler.config.vocab_size) == (subject.device, SMALL)
    result = subject.sample(row({4: 0}))
    assert isinstance(result, SampleResult)
    assert (result.tokens.device, result.tokens.tolist()) == (subject.device, [4])


def test_the_logits_and_the_batch_are_left_unchanged(subject):
    rows = subject.size(22, emulated=5)
    logits = recipes.model_like(rows, SMALL + 2).to(subject.device)
    logits[2, 0], logits[3, 1] = torch.inf, torch.nan
    batch = subject.batch(rows, **recipes.mixed_settings(rows))
    inputs = {field.name: getattr(batch, field.name) for field in fields(Batch)} | {
        "logits": logits
    }

    def snapshot():
        return {k: v.cpu().numpy().tobytes() for k, v in inputs.items() if v is not None}

    before = snapshot()
    subject.sampler(SMALL).sample(logits, batch)
    changed = [name for name, data in snapshot().items() if data != before[name]]
    assert not changed, f"sample wrote to {changed}"


def test_out_is_returned_with_every_row_filled_and_nothing_beyond(subject):
    logits = torch.stack([row({4: 0}), row({4: 0}), row([])]).to(subject.device)
    memory = SampleResult.empty(5, subject.device)
    out = SampleResult(tokens=memory.tokens.fill_(77)[1:4], status=memory.status.fill_(77)[1:4])
    assert subject.sampler(SMALL).sample(logits, subject.batch(3, slots=[0, -1, 0]), out=out) is out
    assert memory.tokens.tolist() == [77, 4, 0, 0, 77]
    assert memory.status.tolist() == [77, Status.OK, Status.OK, Status.EMPTY, 77]


def test_no_later_call_overwrites_a_result(subject):
    first = subject.sample(row({4: 0}))
    subject.sample(row([]))
    assert (first.tokens.tolist(), first.status.tolist()) == ([4], [Status.OK])


def test_settings_changed_in_place_are_seen_by_the_next_call(subject):
    logits = torch.zeros(2, SMALL, device=subject.device)
    due = subject.tokens(logits, step=9, top_k=40)
    sampler, batch = subject.sampler(SMALL), subject.batch(2, top_k=1)
    assert sampler.sample(logits, batch).tokens.tolist() == [0, 0]
    batch.top_k.fill_(40)
    batch.steps.fill_(9)
    assert sampler.sample(logits, batch).tokens.tolist() == due


def test_a_batch_may_have_no_rows(subject):
    assert subject.tokens(torch.zeros(0, SMALL), slots=[]) == []


def test_rows_may_outnumber_requests(subject):
    logits = recipes.flat(3, SMALL).to(subject.device)
    sampler = subject.create(SMALL, max_requests=1, max_rows=3)
    batch = subject.batch(3, slots=[0, 0, 0], seed=5, step=[0, 1, 2], top_p=0.9)
    due = subject.tokens(logits, seed=5, step=[0, 1, 2], top_p=0.9)
    assert sampler.sample(logits, batch).tokens.tolist() == due


def test_autograd_modes_make_no_difference(subject):
    logits = row({4: 0})[None].to(subject.device)
    subject.expect(logits.clone().requires_grad_(), 4, top_p=0.9)
    with torch.inference_mode():
        sampler = subject.create(SMALL, max_requests=1)
        inside = sampler.sample(logits.clone(), subject.batch(1))
    assert inside.tokens.tolist() == sampler.sample(logits, subject.batch(1)).tokens.tolist() == [4]
