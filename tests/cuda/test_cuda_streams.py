"""Two samplers whose kernels overlap on the device draw what each draws alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_engine import FEATURES, Engine, model_logits

from tokendraw import Status

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("name", FEATURES)]

ROWS, STEPS = 3, 200  # few rows leave room on the device for the other stream's
BUSY_CYCLES = 100_000_000


def run(engine, logits):
    tokens = torch.stack([engine.step(logits).clone() for _ in range(STEPS)])
    assert engine.out.status.tolist() == [Status.OK] * ROWS
    return tokens


def engines(name):
    made = [(Engine(name, ROWS, first), model_logits(ROWS, first)) for first in (0, 4)]
    torch.cuda.synchronize()
    return made


def test_two_streams_share_no_state(name):
    due = [run(*pair).tolist() for pair in engines(name)]
    pairs, streams, drawn = engines(name), [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    for stream in streams:
        with torch.cuda.stream(stream):
            # Both queues fill behind this, and a launch on the wrong stream would run ahead.
            torch.cuda._sleep(BUSY_CYCLES)
    for _ in range(STEPS):
        for (engine, logits), stream, tokens in zip(pairs, streams, drawn, strict=True):
            with torch.cuda.stream(stream):
                tokens.append(engine.step(logits).clone())
    torch.cuda.synchronize()
    assert [torch.stack(tokens).tolist() for tokens in drawn] == due


def test_two_threads_share_no_state(name):
    due = [run(*pair).tolist() for pair in engines(name)]
    together = threading.Barrier(2, timeout=300)

    def work(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            engine, logits = Engine(name, ROWS, first), model_logits(ROWS, first)
            together.wait()
            return run(engine, logits).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (0, 4))) == due
