"""Times a head on the CPU against the matmul and `sampler.sample`, taking turns.

    python benchmarks/head_cpu.py HEADS.pt [--rows 1 4] [--threads 1]    # from head_states.py

Before each call, reading 128 MB empties the caches, as a model's layers would.
"""

import argparse
import statistics
import time

import torch

import tokendraw

SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1.0},
    "min-p": {"min_p": 0.05},
    "top-k, top-p": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-p, hot": {"top_p": 0.95},
    "penalties": {"top_k": 50, "repetition_penalty": 1.1, "presence_penalty": 0.5},
    "top-k 1000": {"top_k": 1000},
    "top-p, flat": {"temperature": 2.0, "top_p": 0.9},
}
_LAYERS = torch.ones(2**25)


def milliseconds(weight, states, rows: int, settings: dict, calls: int) -> list[float]:
    """The plain route's mean time, and the head's. Each call counts at the quicker of two runs."""
    features = tokendraw.SamplingParams(**settings).features()
    config = tokendraw.SamplerConfig(
        vocab_size=len(weight), max_requests=rows, dtypes=[weight.dtype], features=features
    )
    head, sampler = tokendraw.create_head(weight, config), tokendraw.create_sampler("cpu", config)
    head.warmup()
    table = tokendraw.RequestTable(config, "cpu")
    requests = [tokendraw.SamplingParams(**settings, seed=row) for row in range(rows)]
    batch = table.batch([table.add(params, range(0, 2000, 10)) for params in requests])
    routes = lambda h: sampler.sample(h @ weight.T, batch), lambda h: head.sample(h, batch)
    times = [], []
    for call in range(calls):
        hidden, runs = states[(torch.arange(rows) + call * rows) % len(states)], ([], [])
        for side in 0, 1, 1, 0:
            _LAYERS.sum()
            start = time.perf_counter()
            result = routes[side](hidden)
            runs[side].append(time.perf_counter() - start)
        table.commit(batch, result)
        for kept, pair in zip(times, runs, strict=True):
            kept.append(min(pair))
    return [1000 * statistics.mean(kept) for kept in times]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("heads")
    parser.add_argument("--model", default="", help="a part of its name")
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--calls", type=int, default=24)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    for name, tensors in torch.load(args.heads, mmap=True).items():
        for dtype in (torch.float32, torch.bfloat16) * (args.model in name):
            weight, states = (tensor.to(dtype, copy=True) for tensor in tensors)
            for rows in args.rows:
                for kind in args.settings:
                    plain, head = milliseconds(weight, states, rows, SETTINGS[kind], args.calls)
                    figures = f"{plain:.2f} ms / {head:.2f} ms = {plain / head:.2f}"
                    print(f"{name} {dtype} batch {rows}, {kind}: {figures}", flush=True)
