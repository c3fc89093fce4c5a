"""One of four processes. It samples in groups of 1 to 4 of them, and saves what it saw."""

import faulthandler
import math
import os
import sys
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from split_cases import CASES, SPLITS, VOCAB, config_of, play
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tokendraw import (
    Batch,
    RequestTable,
    SamplerConfig,
    SamplingParams,
    create_sampler,
    select_backend,
)
from tokendraw.vocab_parallel import RankError, VocabParallelSampler

MEMBERS = {4: [0, 1, 2, 3], 3: [0, 1, 2], 2: [0, 1], 1: [3]}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN = SamplerConfig(vocab_size=VOCAB, max_requests=8, dtypes=[torch.bfloat16])
FILTERED = replace(PLAIN, features=["filters"])
FULL_SIZE = replace(PLAIN, vocab_size=151_936, max_requests=4)
PATIENCE = 600  # seconds


def compile_kernels(rank):
    """A share of them, into the disk cache, so that no kernel is compiled by every rank."""
    device = torch.empty(0, device=DEVICE).device
    uses = [(config_of(case), case.dtype) for case in CASES.values()]
    uses += [(replace(PLAIN, features=["entropy"]), torch.float32)]  # for raw logprobs
    uses += [(replace(PLAIN, features=["logprobs"]), torch.bfloat16)]
    uses += [(config, torch.bfloat16) for config in (FILTERED, FULL_SIZE)]
    create, wanted = select_backend(device).slices, {}
    for config, dtype in uses:
        if DEVICE == "cuda":  # `warmup` would take every dtype and layout
            variants = create(device, config, 0, 8).variants(dtype, config is FULL_SIZE)
            wanted |= dict.fromkeys(variants.values())
        elif rank == 0:
            create(device, config, 0, 8).warmup()
    if wanted:
        from tokendraw.backends.cuda.runtime.launch import load

        load(sorted(wanted, key=str)[rank::4], device)


def timed(work, rank, *arguments):
    """pytest shows these lines if a rank fails or hangs."""
    start, found = time.monotonic(), work(*arguments)
    if rank == 0:
        print(f"{work.__name__}{arguments[:2]}: {time.monotonic() - start:.1f} s", flush=True)
    return found


def played(name, world, group):
    case, rank = CASES[name], dist.get_rank(group)
    widths = SPLITS[world][list(CASES).index(name) % len(SPLITS[world])]
    start, columns = sum(widths[:rank]), widths[rank]
    sampler = VocabParallelSampler(
        DEVICE, config_of(case), group=group, columns=columns, max_top_k=case.max_top_k
    )
    traffic = []

    def sample(logits, batch):
        own = torch.nn.functional.pad(logits, (0, 200), value=math.nan)[:, start : start + columns]
        own = torch.nn.functional.pad(own, (0, 3 * rank), value=math.inf)
        before = own.clone()
        result = sampler.sample(own, batch)
        torch.testing.assert_close(own, before, rtol=0, atol=0, equal_nan=True)
        traffic.append((sampler.traffic.collectives, sampler.traffic.bytes))
        return result

    return {"results": play(case, world, DEVICE, sample, rank), "traffic": traffic}


def requests(config, settings):
    table = RequestTable(config, DEVICE)
    return table.batch([table.add(SamplingParams(seed=i, **s)) for i, s in enumerate(settings)])


def random_logits(rows, columns):
    generator = torch.Generator().manual_seed(0)
    return (2 * torch.randn(rows, columns, generator=generator)).to(DEVICE, torch.bfloat16)


def single_device(config, logits, batch):
    return create_sampler(DEVICE, config, backend="reference").sample(logits, batch).tokens.tolist()


def refusal(call):
    try:
        call()
    except (ValueError, RankError) as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"


def sharded(rank):
    """A head of 1030 columns, as a DTensor."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    logits, batch = random_logits(8, 1030), requests(PLAIN, [{"top_p": 0.8}] * 8)
    own = logits.chunk(4, 1)[rank].contiguous()
    shards = DTensor.from_local(own, mesh, [Shard(1)], shape=logits.shape, stride=logits.stride())
    sampler = VocabParallelSampler(DEVICE, PLAIN, columns=own.shape[1])
    copies = DTensor.from_local(logits, mesh, [Replicate()])
    unpadded = VocabParallelSampler(DEVICE, PLAIN)
    return {
        "tokens": sampler.sample(shards, batch).tokens.tolist(),
        "due": single_device(PLAIN, logits, batch),
        "replicated": refusal(lambda: sampler.sample(copies, batch)),
        "other_split": refusal(lambda: unpadded.sample(shards, batch)),
        "narrow": refusal(lambda: sampler.sample(own[:, :9], batch)),
    }


def misuses(rank):
    settings = [
        *({"top_p": 0.9}, {"top_k": 9}, {"typical_p": 0.5}, {"top_k": 8, "top_n_sigma": 1}),
        *({"top_k": 8, "top_p": 0.9}, {"min_p": 0.1}, {"temperature": 0, "top_p": 0.9}, {}),
    ]
    sampler = VocabParallelSampler(DEVICE, FILTERED, max_top_k=8)
    return {
        "status": sampler.sample(
            random_logits(8, 251), requests(FILTERED, settings)
        ).status.tolist(),
        "disagree": refusal(lambda: VocabParallelSampler(DEVICE, PLAIN, max_top_k=1 + rank // 3)),
        "short": refusal(lambda: VocabParallelSampler(DEVICE, PLAIN, columns=250)),
    }


def at_full_size(rank):
    """With an engine's own `Batch`, whose seeds are int64."""
    config = FULL_SIZE
    logits, slots = random_logits(4, config.vocab_size), torch.arange(4, device=DEVICE)
    found = {}
    for name, max_top_k, settings in (
        ("no filter", 1, {}),
        ("top-k", 50, {"top_k": torch.full_like(slots, 50, dtype=torch.int32)}),
        ("top-p", None, {"top_p": torch.full_like(slots, 0.9, dtype=torch.float32)}),
    ):
        batch = Batch(slots=slots, steps=slots, seed=slots - 2**40, **settings)
        sampler = VocabParallelSampler(DEVICE, config, max_top_k=max_top_k)
        tokens = sampler.sample(logits.chunk(4, 1)[rank], batch).tokens.tolist()
        due = single_device(config, logits, batch) if rank == 0 else None
        found[name] = {"tokens": tokens, "due": due, "bytes": sampler.traffic.bytes}
    return found


def meet(folder, name, rank, count):
    """A barrier of files, which no process's exit can disturb."""
    (folder / f"{name}{rank}").touch()
    while not all((folder / f"{name}{other}").exists() for other in range(count)):
        time.sleep(0.02)


def after_a_death(rank, folder):
    """The survivors stay alive, so that no exit of theirs can free a rank that is stuck."""
    batch, logits = requests(PLAIN, [{}] * 8), random_logits(8, 251)
    VocabParallelSampler(DEVICE, PLAIN).sample(logits, batch)  # compiles, while there is no hurry
    group = dist.new_group(timeout=timedelta(seconds=5))
    sampler = VocabParallelSampler(DEVICE, PLAIN, group=group)
    meet(folder, "ready", rank, 4)
    if rank == 3:
        os._exit(0)
    outcome = refusal(lambda: sampler.sample(logits, batch))
    meet(folder, "survived", rank, 3)
    return outcome


def main(rank, folder):
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    timed(compile_kernels, rank, rank)
    dist.barrier()
    groups = {world: dist.new_group(members) for world, members in MEMBERS.items()}
    seen = {
        (name, world): timed(played, rank, name, world, group)
        for world, group in groups.items()
        for name in CASES
        if rank in MEMBERS[world]
    }
    seen |= {check.__name__: timed(check, rank, rank) for check in (sharded, misuses, at_full_size)}
    torch.save(seen, folder / f"{rank}.pt")
    torch.save(seen | {"death": after_a_death(rank, folder)}, folder / f"{rank}.pt")
    os._exit(0)  # a group that has lost a member cannot be shut down in good order


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
