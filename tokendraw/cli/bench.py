"""Time the backends that can run here, on synthetic logits shaped like a model's."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import time
from typing import TYPE_CHECKING, Any

import tokendraw

from .options import DTYPES, choose_device, first_sentence, positive
from .output import note
from .tabular import print_table

if TYPE_CHECKING:
    import torch

_WORKLOADS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k + top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}
_SECONDS_PER_CELL = 0.2
_ONLY_BY_NAME = ("jax", "triton")  # JAX would take most of a GPU's memory as it starts
_MOST_CALLS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--backend", action="append", metavar="NAME", help="may be repeated (default: all)")
    add("--rows", type=positive, nargs="+", default=[1, 16], metavar="N", help="default: 1 16")
    add("--vocab-size", type=positive, default=151_936, metavar="N", help="default: %(default)s")
    add("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    import torch

    device, dtype = choose_device(args.device), getattr(torch, args.dtype)
    config = tokendraw.SamplerConfig(
        vocab_size=args.vocab_size, max_requests=max(args.rows), dtypes=[dtype]
    )
    names = _backend_names(args.backend, device, config)
    logits = _zipf_logits(config.max_rows, config.vocab_size, device, dtype)
    cells = list(itertools.product(_WORKLOADS, dict.fromkeys(args.rows)))
    times: dict[tuple[str, int], dict[str, float]] = {cell: {} for cell in cells}
    for number, name in enumerate(names, 1):
        note(f"[{number}/{len(names)}] {name} ", end="")
        sampler = tokendraw.create_sampler(device, config, backend=name)
        sampler.warmup()
        for workload, rows in cells:
            seconds = _median_seconds(sampler, logits[:rows], _WORKLOADS[workload])
            times[workload, rows][name] = round(seconds * 1e6, 1)
            note(".", end="")
        note("")

    if args.json:
        results = [{"workload": w, "rows": r, "microseconds": t} for (w, r), t in times.items()]
        setup = {"device": str(device), "dtype": args.dtype, "vocab_size": args.vocab_size}
        print(json.dumps({**setup, "results": results}, indent=2))
    else:
        print(f"Median microseconds a call on {device}, {args.dtype}, {args.vocab_size} tokens")
        body = [
            [*cell, *(f"{t:,.0f}" for t in by_name.values())] for cell, by_name in times.items()
        ]
        print_table([["workload", "rows", *names], *body])
    return 0


def _backend_names(
    asked: list[str] | None, device: torch.device, config: tokendraw.SamplerConfig
) -> list[str]:
    if asked:
        chosen = [tokendraw.select_backend(device, config, backend=name) for name in asked]
    else:
        known = [one for one in tokendraw.list_backends() if one.name not in _ONLY_BY_NAME]
        chosen = [one for one in known if not tokendraw.probe_backend(one, device, config)]
    return list(dict.fromkeys(backend.name for backend in chosen))


def _zipf_logits(
    rows: int, vocab_size: int, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    """Exponential logits give the token of rank r a probability near r ** -sharpness."""
    import torch

    generator = torch.Generator().manual_seed(0)
    sharpness = 1.2 + torch.rand(rows, 1, generator=generator)
    try:
        logits = torch.empty(rows, vocab_size).exponential_(generator=generator)
        return logits.mul_(sharpness).to(device, dtype)
    except RuntimeError as error:
        raise ValueError(f"no room for {rows} rows of logits: {first_sentence(error)}") from None


def _median_seconds(
    sampler: tokendraw.Sampler, logits: torch.Tensor, settings: dict[str, Any]
) -> float:
    """From the call until the device is done, at a new step each time."""
    import torch

    def now() -> float:
        if sampler.device.type != "cpu":
            torch.get_device_module(sampler.device).synchronize()
        return time.perf_counter()

    requests = tokendraw.RequestTable(sampler.config, sampler.device)
    seeds = range(len(logits))
    batch = requests.batch(
        [requests.add(tokendraw.SamplingParams(seed=s, **settings)) for s in seeds]
    )
    out = sampler.sample(logits, batch).check()
    times: list[float] = []
    while sum(times) < _SECONDS_PER_CELL and len(times) < _MOST_CALLS:
        requests.commit(batch, out)
        start = now()
        sampler.sample(logits, batch, out=out)
        times.append(now() - start)
    return statistics.median(times)
