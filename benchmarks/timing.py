"""How calls are timed on the GPU. Each takes a list of calls, one for each rotating input."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Calls = Sequence[Callable[[], object]]


def graph_us(calls: Calls, replays: int = 9) -> float:
    """Microseconds a call: the median over replays of one CUDA graph of them all."""
    calls[0]()  # compiles
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the queue full, so that the launch of the timed replay is hidden
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(calls))
    return statistics.median(times)


def eager_us(calls: Calls, rounds: int = 15) -> float:
    """Microseconds a call on the wall clock, with no graph, so that Python's share counts."""
    times, calls = [], [*calls] * 4
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
    return statistics.median(times)
