"""Times what a newcomer meets: `tokendraw.sample` on one row, a process's first call, and
a `warmup()` with edits and logprobs.

python benchmarks/first_call.py calls [--device cuda] [--logits FILE]
python benchmarks/first_call.py start|warmup [--device cuda] [--against OLDER_CHECKOUT]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import tokendraw

Call = Callable[[], object]

PROMPT = list(range(1000, 1128))
WORKLOADS = {
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "penalty": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2},
    "logprobs": {"temperature": 0.8, "top_p": 0.9, "logprobs": 5},
}
# Torch and its device are ready before the clock starts: a program pays for those without us.
PROCESS = """
import resource, sys, time, torch
logits = torch.randn(1, 50_257, device=sys.argv[1])
logits.sum().item()
start, cpu_start = time.perf_counter(), sum(resource.getrusage(0)[:2])
import tokendraw
{}
print(time.perf_counter() - start, sum(resource.getrusage(0)[:2]) - cpu_start)
"""
FIRST_CALL = "tokendraw.sample(logits, temperature=0.8, top_p=0.9)"
WARMUP = """
config = tokendraw.SamplerConfig(vocab_size=50_257, features=["penalties", "bias", "logprobs"])
tokendraw.create_sampler(logits.device, config).warmup()
"""


def in_turns(calls: dict[str, Call], rounds: int, each: int = 64) -> dict[str, float]:
    """Median microseconds a call. On a GPU, only tokendraw's calls wait for the device."""
    # On the CPU one thread draws a row, and its own clock leaves out other programs.
    clock = time.perf_counter if torch.cuda.is_initialized() else time.thread_time
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = clock()
            for _ in range(each):
                call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append((clock() - start) * 1e6 / each)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def contenders(rows: list[torch.Tensor], settings: dict) -> dict[str, Call]:
    """Each goes through the same rows in turn. Steps advance, so the noise is new each time."""
    device, params = rows[0].device, tokendraw.SamplingParams(seed=1, **settings)
    config = tokendraw.SamplerConfig(
        vocab_size=rows[0].shape[1],
        max_requests=1,
        dtypes=[rows[0].dtype],
        features=params.features(),
        max_logprobs=params.logprobs or 0,
        max_logprob_token_ids=0,
    )
    sampler, table = (
        tokendraw.create_sampler(device, config),
        tokendraw.RequestTable(config, device),
    )
    batch = table.batch([table.add(params, PROMPT)])
    row, step = itertools.cycle(rows).__next__, itertools.count().__next__
    history = {"prompt_ids": PROMPT} if "repetition_penalty" in settings else {}
    calls: dict[str, Call] = {"sample": lambda: tokendraw.sample(row(), **settings, **history)}
    if not history:
        calls["sample, seeded"] = lambda: tokendraw.sample(row(), **settings, seed=1, step=step())
    if device.type == "cpu":
        seed = batch.seed.numpy()

        def kept() -> object:
            seed[0, 0] = step()
            return sampler.sample(row(), batch)

        return calls | {"kept sampler": kept}
    calls["kept sampler"] = lambda: sampler.sample(row(), batch).check()
    if settings == WORKLOADS["temperature"]:
        calls["multinomial(softmax)"] = lambda: torch.multinomial(row().softmax(1), 1)
    if settings == WORKLOADS["top-p"]:
        calls["transformers"] = transformers_top_p(row, **settings)
    return calls


def transformers_top_p(row: Callable[[], torch.Tensor], temperature: float, top_p: float) -> Call:
    """What `generate` does with a row of logits."""
    from transformers.generation import logits_process

    scale = logits_process.TemperatureLogitsWarper(temperature)
    cut = logits_process.TopPLogitsWarper(top_p)
    return lambda: torch.multinomial(cut(None, scale(None, row().float())).softmax(1), 1)


def time_calls(args: argparse.Namespace) -> None:
    if args.logits:
        logits = torch.load(args.logits)[:16]
    else:  # the token of rank r has a probability near r ** -1.7
        logits = 1.7 * torch.empty(16, 151_936).exponential_(generator=torch.manual_seed(0))
    if args.device == "cpu":
        logits = logits[:, :50_257].float()
    rows = [row[None].to(args.device).contiguous() for row in logits]
    print(f"Microseconds for one row of {rows[0].shape[1]:,} {rows[0].dtype} on {args.device}")
    for name in args.workloads:
        times = in_turns(contenders(rows, WORKLOADS[name]), args.rounds)
        print(f"{name}:", "; ".join(f"{who} {us:.1f}" for who, us in times.items()), flush=True)


def time_process(checkout: Path, code: str, device: str, cache: str) -> str:
    caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), cache)
    command = [sys.executable, "-c", PROCESS.format(code), device]
    environment = os.environ | caches | {"PYTHONPATH": str(checkout)}
    output = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    return "{:.2f} ({:.2f} of CPU)".format(*map(float, output.split()[-2:]))


def time_start(args: argparse.Namespace) -> None:
    checkouts = {"this": Path(tokendraw.__file__).parents[1]}
    checkouts |= {"older": args.against.resolve()} if args.against else {}
    code = FIRST_CALL if args.what == "start" else WARMUP
    print(f"Seconds from `import tokendraw` on, in a new process, on {args.device}")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold cache", *["warm cache"] * 3 * (code is FIRST_CALL)):
            times = [
                f"{who} {time_process(path, code, args.device, f'{folder}/{who}')}"
                for who, path in checkouts.items()
            ]
            print(f"{name}:", "; ".join(times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["calls", "start", "warmup"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--logits", type=Path, help="from model_logits.py; default: synthetic")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--against", type=Path, help="another checkout, to take turns with")
    args = parser.parse_args()
    (time_calls if args.what == "calls" else time_start)(args)


if __name__ == "__main__":
    main()
