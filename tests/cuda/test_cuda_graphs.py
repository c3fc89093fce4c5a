"""A graph freezes addresses, and none of the values behind them."""

import pytest
import torch
from cuda_engine import DEVICE, FEATURES, Engine, model_logits

import tokendraw

pytestmark = pytest.mark.cuda


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.parametrize("name", FEATURES)
def test_replays_see_new_requests_and_refilled_batches(name):
    eager, replayed = Engine(name), Engine(name)
    inputs = [model_logits(12, salt) for salt in range(3)]
    logits = torch.empty_like(inputs[0])
    graph, tokens = captured(lambda: replayed.step(logits))  # warm-up alone must be enough
    for turn in range(30):
        logits.copy_(inputs[turn % 3])
        for engine in (eager, replayed):
            engine.table.remove(engine.slots.pop(turn % 5))
            engine.slots.append(engine.add(100 + turn))
        slots = [-1 if (row + turn) % 7 == 0 else slot for row, slot in enumerate(eager.slots)]
        eager.batch = eager.table.batch(slots)
        replayed.table.batch(slots, out=replayed.batch)
        for _ in range(2):  # the second replay has only the commit to advance its steps
            graph.replay()
            assert tokens.tolist() == eager.step(logits).tolist()
            assert replayed.batch.steps[replayed.batch.slots >= 0].tolist() == (
                eager.batch.steps[eager.batch.slots >= 0].tolist()
            )
    replayed.out.check()


def test_a_graph_of_the_one_call_function_sees_new_settings_and_steps():
    logits = model_logits(8)
    settings = {
        "temperature": torch.ones(8, device=DEVICE),
        "top_k": torch.zeros(8, dtype=torch.int64, device=DEVICE),
        "top_p": torch.ones(8, device=DEVICE),
        "seed": torch.arange(8, device=DEVICE),
        "step": torch.tensor(0, device=DEVICE),
    }
    tokendraw.sample(logits, **settings)  # compiles
    graph, result = captured(lambda: tokendraw.sample(logits, **settings, check=False))
    seen = set()
    for name, value in [("step", 5), ("temperature", 3), ("top_p", 0.5), ("top_k", 4), ("seed", 9)]:
        settings[name].fill_(value)
        graph.replay()
        tokens = result.check().tokens.tolist()
        assert tokens == tokendraw.sample(logits, **settings).tokens.tolist(), name
        seen.add(tuple(tokens))
    assert len(seen) == 5


def test_a_graph_of_an_unseeded_call_draws_afresh():
    logits = torch.zeros_like(model_logits(2))
    tokendraw.sample(logits)  # compiles
    graph, result = captured(lambda: tokendraw.sample(logits, check=False))
    seen = set()
    for _ in range(20):
        graph.replay()
        seen.add(tuple(result.check().tokens.tolist()))
    assert len(seen) == 20


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_one_call_function_compiles_into_one_graph(mode):
    def draw(logits, step):
        return tokendraw.sample(logits * 2, top_p=0.9, seed=2**64 - 3, step=step, check=False)

    logits, steps = model_logits(8) / 4, torch.arange(6, device=DEVICE)
    due = [draw(logits, step).tokens.tolist() for step in steps]
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: draw(*given).tokens, fullgraph=True, mode=mode)
    assert [compiled(logits, step.clone()).tolist() for step in steps] == due
