"""Bytes and collectives of sampling from slices, and a rank's own time, against whole rows.

torchrun --nproc-per-node 4 benchmarks/vocab_parallel.py [--logits LOGITS.pt] [--device cuda]
"""

import argparse
import itertools
import os
import re
import timeit
from functools import cache, partial
from pathlib import Path

import timing
import torch
import torch.distributed as dist

import tokendraw
from tokendraw.vocab_parallel import VocabParallelSampler

VOCAB = 151_936
SCENARIOS = {  # max_top_k, features, settings
    "no filter": (1, [], {}),
    "top-k 50, top-p 0.9": (50, [], {"top_k": 50, "top_p": 0.9}),
    "top-k 50, 20 logprobs": (50, ["logprobs"], {"top_k": 50, "logprobs": 20}),
    "top-p 0.9": (None, [], {"top_p": 0.9}),
    "typical-p 0.9": (None, ["filters"], {"typical_p": 0.9}),
}


def bytes_written(call, device, repeats=3):
    """By a rank in a call, as Linux counts them. With gloo that is all it sends, with headers."""

    def so_far():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    call()  # compiles
    dist.barrier()
    before = so_far()
    for _ in range(repeats):
        call()
    written = torch.tensor([so_far() - before], device=device)
    dist.all_reduce(written)
    return written.item() / dist.get_world_size() / repeats


@cache
def written_in_gather(shape, device):
    own, *every = torch.zeros(
        1 + dist.get_world_size(), *shape, dtype=torch.bfloat16, device=device
    )
    return bytes_written(partial(dist.all_gather, every, own), device, repeats=1)


def own_work(sampler, logits, batch):
    """A call that does this rank's work alone: each collective is a copy of its recorded result."""
    ranks, results = sampler._ranks, []

    def recording(collective):
        def call(message):
            received = collective(message)
            results.append((message if received is None else received).clone())
            return received

        return call

    for name in ("gather", "add", "keep_highest"):
        setattr(ranks, name, recording(getattr(ranks, name)))
    out = sampler.sample(logits, batch)
    replayed = itertools.cycle(results)
    ranks.gather = lambda message: next(replayed).clone()
    ranks.add = ranks.keep_highest = lambda message: message.copy_(next(replayed))
    return partial(sampler.sample, logits, batch, out=out)


def microseconds(call, device):
    if device == "cuda":
        return f"{timing.graph_us([call] * 4):.0f} ({timing.eager_us([call], 5):.0f} eager)"
    return f"{min(timeit.repeat(call, number=3, repeat=15)) / 3 * 1e6:.0f}"


def whole_rows(path, rows):
    if path is None:
        return 2 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))
    saved = torch.load(path)
    return saved[torch.arange(rows) % len(saved)]


def report(args, rows, name):
    """One line of the table, on the first rank. The others wait while it is timed."""
    max_top_k, features, settings = SCENARIOS[name]
    rank, world = dist.get_rank(), dist.get_world_size()
    logits = whole_rows(args.logits, rows).to(args.device, torch.bfloat16)
    own = logits.chunk(world, 1)[rank].contiguous()
    config = tokendraw.SamplerConfig(
        vocab_size=logits.shape[1], max_requests=rows, dtypes=[own.dtype], features=features
    )
    table = tokendraw.RequestTable(config, args.device)
    params = partial(tokendraw.SamplingParams, temperature=0.7, **settings)
    batch = table.batch([table.add(params(seed=row)) for row in range(rows)])
    split = VocabParallelSampler(args.device, config, max_top_k=max_top_k, check_ranks=False)
    written = bytes_written(partial(split.sample, own, batch), args.device)
    baseline = written_in_gather(own.shape, args.device)
    moved, gathered = split.traffic, (world - 1) * own.nbytes
    alone, line = own_work(split, own, batch), None
    if rank == 0:
        whole = tokendraw.create_sampler(args.device, config)
        due = whole.sample(logits, batch)
        if not torch.equal(alone().tokens, due.tokens):
            raise SystemExit(f"{name}: drew {alone().tokens}, but one device draws {due.tokens}")
        plain = partial(whole.sample, logits, batch, out=due)
        line = (
            f"| {name} | {rows} | {moved.collectives} | {moved.bytes / rows:.0f} "
            f"| {gathered / max(moved.bytes, 1):.0f} | {written / rows:.0f} "
            f"| {baseline / max(written, 1):.0f} | {microseconds(alone, args.device)} "
            f"| {microseconds(plain, args.device)} |"
        )
    dist.barrier()
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logits", help="from model_logits.py; by default they are flat")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--collectives", default="gloo")
    parser.add_argument("--rows", type=int, nargs="+", default=[32])
    parser.add_argument("--settings", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    args = parser.parse_args()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(args.collectives)
    if dist.get_rank() == 0:
        print(
            "| Settings | Rows | Collectives | Bytes a row | Times fewer | Written a row "
            "| Times fewer | µs on a slice | µs on whole rows |"
        )
    for name, rows in itertools.product(args.settings, args.rows):
        if line := report(args, rows, name):
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
