"""Threads, forks and memory."""

import copy
import multiprocessing
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import profile

import tokendraw
from tokendraw import Batch, SamplerConfig, SampleResult
from tokendraw.backends.cpu import variants, workers

ROWS, VOCAB = 64, 2**16  # enough for four threads
PATIENCE = 60  # seconds, after which a wait counts as a hang


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def logits():
    return torch.randn(ROWS, VOCAB, generator=torch.Generator().manual_seed(0)).bfloat16()


def new_sampler():
    config = SamplerConfig(vocab_size=VOCAB, max_requests=ROWS, dtypes=[torch.bfloat16])
    return tokendraw.create_sampler("cpu", config, backend="cpu")


def batch_at(step):
    rows = torch.arange(ROWS)
    return Batch(
        slots=rows,
        steps=torch.full((ROWS,), step),
        seed=rows,
        top_k=(rows % 3 * 40).int(),
        top_p=torch.full((ROWS,), 0.8),
    )


def test_tokens_do_not_depend_on_the_thread_count(logits):
    sampler, drawn = new_sampler(), set()
    for threads in (1, 2, 3, 4, 9):
        torch.set_num_threads(threads)
        drawn.add(tuple(sampler.sample(logits, batch_at(0)).tokens.tolist()))
    assert len(drawn) == 1


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_a_call_uses_as_many_threads_as_torch_has_by_then(logits, threads, monkeypatch):
    sampler, kernel = new_sampler(), variants.kernel("resolve")
    everyone, joined = threading.Barrier(threads, timeout=PATIENCE), []

    def meet_first(thread, *arguments):
        joined.append(thread)
        everyone.wait()
        kernel(thread, *arguments)

    monkeypatch.setattr(variants, "kernel", lambda name: meet_first)
    torch.set_num_threads(threads)
    sampler.sample(logits, batch_at(0))
    assert sorted(joined) == list(range(threads))


def test_samplers_on_different_threads_do_not_disturb_each_other(logits):
    def generate(first_step):
        sampler = new_sampler()
        steps = range(first_step, first_step + 8)
        return [sampler.sample(logits, batch_at(step)).tokens.tolist() for step in steps]

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(generate, (0, 100, 200)))
    assert together == [generate(step) for step in (0, 100, 200)]


def test_a_copy_of_a_sampler_has_scratch_memory_of_its_own(logits):
    sampler = new_sampler()
    due = sampler.sample(logits, batch_at(0)).tokens
    twin = copy.deepcopy(sampler)
    assert twin._workspace.linked_call().draws != sampler._workspace.linked_call().draws
    assert torch.equal(twin.sample(logits, batch_at(0)).tokens, due)


def test_a_call_does_not_wait_for_a_worker_that_never_comes(logits, monkeypatch):
    sampler = new_sampler()
    due = sampler.sample(logits, batch_at(0)).tokens

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert torch.equal(sampler.sample(logits, batch_at(0)).tokens, due)

    monkeypatch.setattr(threading.Thread, "start", lambda thread: None)
    out = sampler.sample(logits, batch_at(0))
    assert torch.equal(out.tokens, due)


def test_an_offer_taken_after_its_call_runs_nothing(monkeypatch):
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(threading.Thread, "start", lambda thread: None)
    joined = []
    workers.run(joined.append, (), threads=2)
    workers._pool.offers.get_nowait().take()
    assert joined == [0]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_parent_and_child_both_sample_on_threads_after_a_fork(logits):
    sampler, batch = new_sampler(), batch_at(0)
    due = sampler.sample(logits, batch).tokens.tolist()

    def carry_on():
        assert sampler.sample(logits, batch).tokens.tolist() == due
        assert any(thread.name == "tokendraw-cpu" for thread in threading.enumerate())

    child = multiprocessing.get_context("fork").Process(target=carry_on, daemon=True)
    child.start()
    carry_on()
    child.join(PATIENCE)
    assert child.exitcode == 0


def test_sampling_into_a_result_allocates_no_buffer(logits):
    sampler, batch, out = new_sampler(), batch_at(0), SampleResult.empty(ROWS, "cpu")
    strided = logits.t().contiguous().t()
    sampler.warmup()

    def sample():
        sampler.sample(logits, batch, out=out)
        sampler.sample(strided, batch, out=out)

    with profile(profile_memory=True) as recording:
        sample()
    assert [event.name for event in recording.events() if event.cpu_memory_usage] == []

    tracemalloc.start()  # sees NumPy's and numba's buffers
    try:
        sample()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * VOCAB // 64  # Python's own small objects: less than one row's maxima
