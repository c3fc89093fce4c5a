"""Bytes, collectives and time of sampling from slices, against gathering the logits first.

torchrun --nproc-per-node 4 benchmarks/vocab_parallel.py [--device cuda --collectives nccl]
"""

import argparse
import os
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import tokendraw
from tokendraw.integrations.vocab_parallel import VocabParallelSampler

VOCAB = 151_936
SCENARIOS = {  # max_top_k, features, settings
    "no filter": (1, [], {}),
    "top-k 50, top-p 0.9": (50, [], {"top_k": 50, "top_p": 0.9}),
    "top-k 50, 20 logprobs": (50, ["logprobs"], {"top_k": 50, "logprobs": 20}),
    "top-p 0.9": (None, [], {"top_p": 0.9}),
    "typical-p 0.9": (None, ["filters"], {"typical_p": 0.9}),
}


def bytes_written():
    """By this process, as Linux counts them. With gloo that is all it sends, headers included."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])


def measure(call, repeats):
    """The tokens, the bytes that a rank writes on average in a call, and the median time."""
    tokens = call().tokens.tolist()
    dist.barrier()
    before, times = bytes_written(), []
    for _ in range(repeats):
        start = time.perf_counter()
        call().tokens.cpu()
        times.append(time.perf_counter() - start)
    written = torch.tensor([bytes_written() - before], device=call().tokens.device)
    dist.all_reduce(written)
    return tokens, written.item() / dist.get_world_size() / repeats, statistics.median(times)


def gather_and_sample(sampler, own, batch):
    slices = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(slices, own)
    return sampler.sample(torch.cat(slices, 1), batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--collectives", default="gloo")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(args.collectives)
    rank, world, rows = dist.get_rank(), dist.get_world_size(), args.rows
    torch.manual_seed(rank)
    own = (3 * torch.randn(rows, -(-VOCAB // world))).to(args.device, torch.bfloat16)
    gathered = (world - 1) * own.nbytes
    lines = [
        f"{world} ranks, {rows} rows; a gather brings a rank {gathered // rows} bytes a row",
        "| Settings | Collectives | Bytes a row | Times fewer | Written a row | Times fewer "
        "| ms | ms by gather |",
    ]
    for name, (max_top_k, features, settings) in SCENARIOS.items():
        config = tokendraw.SamplerConfig(
            vocab_size=VOCAB, max_requests=rows, dtypes=[own.dtype], features=features
        )
        table = tokendraw.RequestTable(config, args.device)
        batch = table.batch(
            [table.add(tokendraw.SamplingParams(seed=row, **settings)) for row in range(rows)]
        )
        split = VocabParallelSampler(args.device, config, max_top_k=max_top_k)
        whole = tokendraw.create_sampler(args.device, config)
        tokens, written, seconds = measure(partial(split.sample, own, batch), args.repeats)
        due, baseline, slow = measure(partial(gather_and_sample, whole, own, batch), args.repeats)
        if tokens != due:
            raise SystemExit(f"{name}: drew {tokens}, but one device draws {due}")
        moved = split.traffic
        lines.append(
            f"| {name} | {moved.collectives} | {moved.bytes / rows:.0f} "
            f"| {gathered / max(moved.bytes, 1):.0f} | {written / rows:.0f} "
            f"| {baseline / max(written, 1):.0f} | {seconds * 1e3:.1f} | {slow * 1e3:.1f} |"
        )
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
