"""Times the cpu backend beside transformers, llama.cpp and one read of the logits.

    python benchmarks/cpu.py logits.pt --llama-library PREFIX/lib/libllama.so --out cpu.json

`logits.pt` holds a model's logits as one tensor [rows, vocabulary]. The contenders take turns over
the same rotating inputs. A time is the median, over the rounds, of a round's mean call.
"""

import argparse
import itertools
import json
import math
import platform
import statistics
import sys
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from cpu_peers import Contender, LlamaCpp, timed, transformers_sampler
from torch import Tensor

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SampleResult, SamplingParams

WORKLOADS = {
    "greedy": SamplingParams(temperature=0),
    "temperature": SamplingParams(temperature=0.7),
    "min-p": SamplingParams(temperature=0.7, min_p=0.05),
    "top-p": SamplingParams(temperature=0.7, top_p=0.9),
    "top-k + top-p": SamplingParams(temperature=0.7, top_k=50, top_p=0.9),
}
BATCHES = (1, 32)
POOL_ROWS = 256  # of 151,936 bfloat16 logits, 78 MB: more than a core's caches hold
CHECKED_ROWS = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("logits", type=Path)
    add("--llama-library", type=Path, help="llama.cpp's shared library; without it, it is left out")
    add("--llama-version", help="to record in the JSON, since the library does not tell")
    add("--out", type=Path, default=Path("cpu.json"), help="default: %(default)s")
    add("--threads", type=int, default=1, help="for all but llama.cpp, whose chain uses one")
    add("--rounds", type=int, default=5, help="default: %(default)s")
    add("--seconds", type=float, default=0.1, help="of a contender's turn (default: %(default)s)")
    return parser.parse_args()


def input_pools(path: Path) -> dict[str, Tensor]:
    """The model's rows, repeated with their ids shifted, and as many standard normal ones."""
    model = torch.load(path, map_location="cpu", weights_only=True)
    copies = [model.roll(1009 * copy, 1) for copy in range(math.ceil(POOL_ROWS / len(model)))]
    flat = torch.randn(POOL_ROWS, model.shape[1], generator=torch.Generator().manual_seed(0))
    return {"model": torch.cat(copies)[:POOL_ROWS], "flat": flat.to(model.dtype)}


def tokendraw_sampler(params: SamplingParams, like: Tensor, backend: str) -> Contender:
    """Times `sampler.sample`. The commit that gives the next call fresh noise is not timed."""
    rows, vocab_size = like.shape
    config = SamplerConfig(vocab_size=vocab_size, max_requests=rows, dtypes=[like.dtype])
    sampler = tokendraw.create_sampler("cpu", config, backend=backend)
    sampler.warmup()
    table, out = RequestTable(config, "cpu"), SampleResult.empty(rows, "cpu", config)
    batch = table.batch([table.add(replace(params, seed=seed)) for seed in range(rows)])
    sample = timed(lambda logits: sampler.sample(logits, batch, out=out).tokens)

    def run(logits: Tensor) -> tuple[Tensor, float]:
        outcome = sample(logits)
        table.commit(batch, out)
        return outcome

    return run


def count_mismatches(params: SamplingParams, inputs: list[Tensor]) -> int:
    ours, due = (tokendraw_sampler(params, inputs[0], name) for name in ("cpu", "reference"))
    checked = inputs[: CHECKED_ROWS // len(inputs[0])]
    return sum(int((ours(logits)[0] != due(logits)[0]).sum()) for logits in checked)


def microseconds(
    contenders: dict[str, Contender], inputs: list[Tensor], rounds: int, seconds: float
) -> dict[str, float]:
    rotations = {name: itertools.cycle(inputs) for name in contenders}
    means: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender(inputs[-1])
    for _, (name, contender) in itertools.product(range(rounds), contenders.items()):
        calls: list[float] = []
        deadline = time.perf_counter() + seconds
        while not calls or time.perf_counter() < deadline:
            calls.append(contender(next(rotations[name]))[1])
        means[name].append(statistics.mean(calls))
    return {name: round(statistics.median(turns) * 1e6, 1) for name, turns in means.items()}


def meets_targets(workload: str, rows: int, speedups: dict[str, float]) -> dict[str, bool]:
    """For each contender that has a target in this cell, whether tokendraw meets it."""
    least: dict[str, float] = {}
    if "top-p" in workload:
        least = {"transformers": 100, "llama.cpp": 3, "llama.cpp chain alone": 3}
    if rows == max(BATCHES):
        least["amax"] = 1 / 3 if "top-p" in workload else 1 / 2
    return {name: speedups[name] >= due for name, due in least.items() if name in speedups}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def main() -> int:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    pools = input_pools(args.logits)
    llama = LlamaCpp(args.llama_library) if args.llama_library else None
    cells: list[dict[str, Any]] = []
    for (kind, pool), (workload, params), rows in itertools.product(
        pools.items(), WORKLOADS.items(), BATCHES
    ):
        inputs = list(pool.split(rows))
        contenders = {
            "tokendraw": tokendraw_sampler(params, inputs[0], "cpu"),
            "amax": timed(lambda logits: logits.amax(1)),
            "transformers": transformers_sampler(params),
        }
        if llama is not None:
            contenders["llama.cpp"] = llama.sampler(params, from_logits=True)
            contenders["llama.cpp chain alone"] = llama.sampler(params, from_logits=False)
        times = microseconds(contenders, inputs, args.rounds, args.seconds)
        ours = times["tokendraw"]
        speedups = {name: spent / ours for name, spent in times.items() if name != "tokendraw"}
        met = meets_targets(workload, rows, speedups)
        cells.append(
            {"logits": kind, "workload": workload, "rows": rows, "microseconds": times}
            | {"targets_met": met, "mismatches": count_mismatches(params, inputs)}
        )
        peers = "".join(
            f"  {name} {ratio:6.2f}x{' ' if met.get(name, True) else '!'}"
            for name, ratio in speedups.items()
        )
        print(f"{kind:5} {workload:13} {rows:2} rows {ours:7.0f} us{peers}", flush=True)
    print("Each ratio is that contender's time over tokendraw's; ! marks a missed target.")

    packages = ("tokendraw", "torch", "numba", "transformers")
    report = {
        "cpu": describe_machine(),
        "threads": args.threads,
        "versions": {name: version(name) for name in packages} | {"llama.cpp": args.llama_version},
        "vocab_size": pools["model"].shape[1],
        "dtype": str(pools["model"].dtype).removeprefix("torch."),
        "checked_rows_per_cell": CHECKED_ROWS,
        "cells": cells,
    }
    args.out.write_text(json.dumps(report, indent=2) + "\n")
    mismatches = sum(cell["mismatches"] for cell in cells)
    print(f"{mismatches} of {CHECKED_ROWS * len(cells)} tokens differ from the reference's.")
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main())
