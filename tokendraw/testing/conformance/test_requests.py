"""The sampler in an engine's loop, with a `RequestTable`."""

import pytest
import torch

from ... import RequestTable, SampleResult, SamplingParams, Status
from ...backends.portable import PortableSampler
from .. import recipes
from ..recipes import SMALL, row

pytestmark = pytest.mark.tokendraw_capability("requests")

_PARAMS = SamplingParams(temperature=1.2, top_k=50, top_p=0.95, seed=2**40 + 3)


@pytest.fixture
def table(subject):
    return RequestTable(subject.sampler(SMALL).config, subject.device)


def _logits(subject, rows):
    return recipes.flat(1, SMALL).repeat(rows, 1).to(subject.device)


def _advance(subject, table, slots):
    batch = table.batch(slots)
    result = subject.sampler(SMALL).sample(_logits(subject, len(slots)), batch)
    table.commit(batch, result)
    return result.tokens.tolist()


def _due(subject, steps, **changes):
    settings = {name: getattr(_PARAMS, name) for name in ("temperature", "top_k", "top_p", "seed")}
    return subject.tokens(_logits(subject, len(steps)), step=steps, **settings, **changes)


def test_a_request_draws_at_the_step_after_its_prompt_and_output(subject, table):
    steps = range(2, 2 + subject.size(20, emulated=3))
    slot = table.add(_PARAMS, [4, 5, -1])
    tokens = [_advance(subject, table, [slot])[0] for _ in steps]
    assert tokens == _due(subject, steps)
    resumed = table.add(_PARAMS, [4, 5], tokens[:-1])
    assert _advance(subject, table, [resumed]) == tokens[-1:]


def test_a_fork_goes_on_as_another_sample(subject, table):
    parent = table.add(_PARAMS, [4])
    child = table.fork(parent, sample_index=6)
    assert _advance(subject, table, [child, parent]) == _due(subject, [1, 1], sample_index=[6, 0])


def test_a_reused_slot_behaves_as_in_a_fresh_table(subject, table):
    old = table.add(SamplingParams(temperature=0, min_p=0.9, seed=1, sample_index=4), [1, 2, 3])
    late = table.batch([old])
    result = subject.sampler(SMALL).sample(_logits(subject, 1), late)
    table.remove(old)
    assert table.add(_PARAMS) == old
    table.commit(late, result)
    assert [_advance(subject, table, [old])[0] for _ in range(2)] == _due(subject, [0, 1])


def test_a_failed_or_uncommitted_sample_advances_nothing(subject, table):
    slot = table.add(_PARAMS)
    sampler, batch = subject.sampler(SMALL), table.batch([slot])
    sampler.sample(_logits(subject, 1), batch)
    failed = sampler.sample(row([])[None].to(subject.device), batch)
    assert failed.status.tolist() == [Status.EMPTY]
    table.commit(batch, failed)
    assert _advance(subject, table, [slot]) == _due(subject, [0])


def test_a_replayed_cuda_graph_draws_each_steps_tokens(subject, table):
    sampler, logits = subject.sampler(SMALL), _logits(subject, 2)
    if subject.device.type != "cuda" or "cuda" not in subject.target.record.device_types:
        pytest.skip("CUDA graphs are asked only of backends made for CUDA")
    if isinstance(sampler, PortableSampler):
        pytest.skip("the portable sampler reads back from the device")
    batch = table.batch([table.add(_PARAMS), table.add(SamplingParams())])
    out = SampleResult.empty(2, subject.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(subject.device):
        table.commit(batch, sampler.sample(logits, batch, out=out))  # compiles, and takes step 0
        with torch.cuda.graph(graph):
            table.commit(batch, sampler.sample(logits, batch, out=out))
        replays = []
        for _ in range(20):
            graph.replay()
            replays.append(out.tokens.tolist())
    seeded, unseeded = zip(*replays, strict=True)
    assert list(seeded) == _due(subject, range(1, 21))
    assert len(set(unseeded)) > 5
