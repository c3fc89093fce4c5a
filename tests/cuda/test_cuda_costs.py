"""What a step must not cost: an allocation, or a wait for the device."""

from contextlib import contextmanager

import pytest
import torch
from cuda_engine import DEVICE, FEATURES, VOCAB, Engine, config, model_logits

import tokendraw

pytestmark = pytest.mark.cuda


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device=DEVICE).item()  # shows that the guard is on
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", FEATURES)
def test_a_sampler_allocates_once(name):
    torch.ones(1, device=DEVICE)  # starts the allocator
    before = allocations()
    tokendraw.create_sampler(DEVICE, config(name), backend="cuda").warmup()
    assert allocations() - before == 1


def test_the_workspace_is_under_a_tenth_of_the_logits():
    logits = torch.empty(64, VOCAB, dtype=torch.bfloat16, device=DEVICE)
    requested = "requested_bytes.all.allocated"
    before = torch.cuda.memory_stats()[requested]
    tokendraw.create_sampler(DEVICE, config("plain", len(logits)), backend="cuda")
    assert 0 < torch.cuda.memory_stats()[requested] - before < logits.nbytes / 10


@pytest.mark.parametrize("name", FEATURES)
def test_a_step_with_out_allocates_nothing(name):
    engine, logits = Engine(name), model_logits(12)
    layouts = [logits, logits.float(), logits.T.contiguous().T]
    before = allocations()
    for layout in layouts:
        engine.table.batch(engine.slots[::-1], out=engine.batch)
        engine.step(layout)
    assert allocations() == before
    engine.out.check()


def test_a_call_without_out_allocates_only_its_result():
    engine, logits = Engine("plain"), model_logits(12)
    before = allocations()
    engine.sampler.sample(logits, engine.batch)
    assert allocations() - before == len(["tokens", "status"])


@pytest.mark.parametrize("name", FEATURES)
def test_nothing_in_an_engines_loop_waits_for_the_device(name):
    engine, logits = Engine(name), model_logits(12)
    table = engine.table
    with waiting_forbidden():
        table.remove(engine.slots[0])
        slots = [engine.add(100), table.add(tokendraw.SamplingParams()), -1, *engine.slots[4:]]
        slots.append(table.fork(slots[0], sample_index=9))
        batch = table.batch(slots)
        result = engine.sampler.sample(logits, batch)
        table.commit(batch, result, result.tokens > 0)
        table.batch(slots, out=engine.batch)
        engine.step(logits)
    result.check()
    engine.out.check()


def test_the_one_call_function_waits_only_to_check():
    logits, steps = model_logits(4), torch.arange(4, device=DEVICE)
    due = tokendraw.sample(logits, top_p=0.9, seed=1, step=steps)
    with waiting_forbidden():
        result = tokendraw.sample(logits, top_p=0.9, seed=1, step=steps, check=False)
    assert torch.equal(result.tokens, due.tokens)
