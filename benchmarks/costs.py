"""Measure what surrounds a call on the GPU: growth with size, the table's work, and memory.

python benchmarks/costs.py LOGITS.pt
python benchmarks/costs.py --host DEVICE  # only the host's time in the table, on any device
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import torch
from model_logits import resize
from ours import Ours, config_for
from timing import eager_us, graph_us
from torch import Tensor
from workload import INPUTS, SETTINGS, Workload, make_logits, text_like_ids, with_edits

import tokendraw

PARAMS = SETTINGS["top-k+top-p"]


def workload(model_rows: Tensor, rows: int, vocab: int, history: int, edits: bool) -> Workload:
    logits = make_logits("model", resize(model_rows, vocab).cuda(), rows)
    params = [with_edits(PARAMS, vocab) if edits else PARAMS for _ in range(rows)]
    return Workload(logits, params, history_length=history)


def sample_us(work: Workload) -> float:
    ours = Ours(work)
    return graph_us([partial(ours, index) for index in range(INPUTS)])


def growth(model_rows: Tensor) -> None:
    for name, small, large in (
        ("batch 128 to 1,280", (128, 151_936, 1024, False), (1280, 151_936, 1024, False)),
        ("vocabulary 26,000 to 260,000", (256, 26_000, 1024, False), (256, 260_000, 1024, False)),
        ("history 4,096 to 40,960", (256, 151_936, 4096, True), (256, 151_936, 40_960, True)),
    ):
        before, after = (sample_us(workload(model_rows, *sizes)) for sizes in (small, large))
        print(f"{name}: {before:.1f} to {after:.1f} us, {after / before:.1f} times")


def top_p_parts(model_rows: Tensor) -> None:
    """At 0.999999 the scan weighs every token as ever, but hardly a winner is in doubt."""
    logits = make_logits("model", model_rows.cuda(), 256)
    for top_p in (1, 0.999999, 0.9):
        work = Workload(logits, [replace(SETTINGS["top-p"], top_p=top_p)] * 256)
        print(f"top-p {top_p} at batch 256: {sample_us(work):.1f} us")


def table_work(work: Workload) -> None:
    ours = Ours(work)
    batch = ours.table.batch(ours.slots)
    steps = batch.steps.clone()
    calls = [partial(ours, index) for index in range(INPUTS)]
    times = {"sample, graph": graph_us(calls), "sample, eager": eager_us(calls)}
    commits = [partial(ours.table.commit, batch, ours.out)] * INPUTS
    times |= {"commit, graph": graph_us(commits), "commit, eager": eager_us(commits)}
    assert (batch.steps > steps).all() and int(batch.steps.max()) < ours.config.max_history
    print(f"{ours.config.features or 'no features'}, {len(ours.slots)} requests, us:")
    print("  " + "; ".join(f"{name} {us:.1f}" for name, us in times.items()))


def host_us(call: Callable[[], object], prepare: Callable[[], object], device: str) -> list[float]:
    """The times until a few calls return, with the device idle as each starts."""
    times = []
    for _ in range(12):
        prepare()
        if device != "cpu":
            torch.accelerator.synchronize()
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times[2:]


def host_work(device: str, requests: int = 256, vocab: int = 151_936) -> None:
    """It uses nothing newer than release 0.1.0, so that the two can be compared."""
    features = ["penalties", "bias", "logprobs", "speculation"]
    config = tokendraw.SamplerConfig(
        vocab_size=vocab, max_requests=requests, features=features, max_history=4096, max_drafts=4
    )
    table = tokendraw.RequestTable(config, device)
    params = [with_edits(PARAMS, vocab) for _ in range(requests)]
    prompts = list(text_like_ids((requests, 1024), vocab).numpy())
    slots = [table.add(*request) for request in zip(params, prompts, strict=True)]
    batch, turn = table.batch(slots), cycle([slots[::-1], slots])
    drafts = torch.zeros(requests, 4, dtype=torch.int64, device=device)
    counts = np.arange(requests) % 5
    result = tokendraw.SampleResult(
        tokens=torch.arange(requests, device=device),
        status=torch.zeros(requests, dtype=torch.int32, device=device),
    )

    arrivals: list[tuple] = []

    def turn_over() -> None:
        for slot, arrival in zip(slots, arrivals, strict=False):
            table.remove(slot)
            table.add(*arrival)
        table.batch(slots, out=batch)

    def arrive(remake: Callable = lambda own: own, convert: Callable = np.asarray) -> None:
        arrivals[:] = zip(map(remake, params[:16]), map(convert, prompts[:16]), strict=True)

    def with_new_penalty(own: tokendraw.SamplingParams) -> tokendraw.SamplingParams:
        return replace(own, presence_penalty=random.random())

    cases = (
        ("admit 16 with edits, then batch", turn_over, arrive),
        ("  with new SamplingParams", turn_over, partial(arrive, replace)),
        ("  with a new penalty in each", turn_over, partial(arrive, with_new_penalty)),
        ("  new, with prompts in lists", turn_over, partial(arrive, replace, np.ndarray.tolist)),
        ("batch, same slots", lambda: table.batch(slots, out=batch), tuple),
        ("batch, other slots", lambda: table.batch(next(turn), out=batch), tuple),
        ("batch, other slots, no out", lambda: table.batch(next(turn)), tuple),
        (
            "  with drafts",
            lambda: table.batch(next(turn), drafts=drafts, draft_counts=counts),
            tuple,
        ),
        ("commit", lambda: table.commit(batch, result), tuple),
    )
    times: dict[str, list[float]] = {name: [] for name, *_ in cases}
    for _ in range(30):  # in turns, as a host's speed changes from second to second
        for name, call, prepare in cases:
            times[name] += host_us(call, prepare, device)
    print(f"the host's time with {requests} requests on {device}, us:")
    for name, own in times.items():
        print(f"  {name}: {statistics.median(own):.1f}")


def flat_top_p(vocab: int = 151_936, seeds: int = 1024) -> None:
    """One flat row's time, by what top-p makes of the winner of the unfiltered draw."""
    params = SETTINGS["top-p"]
    row = torch.randn(1, vocab, device="cuda", dtype=torch.bfloat16) * 2
    draw = partial(tokendraw.sample, row.expand(seeds, -1), seed=range(seeds), step=0)
    first = draw(temperature=params.temperature).tokens
    dropped = first != draw(temperature=params.temperature, top_p=params.top_p).tokens
    shares = (row[0].float() / params.temperature).softmax(0)
    groups, own = shares.view(-1, 64), shares[first]
    most_ahead = (groups.amax(1) >= own[:, None]).float() @ groups.sum(1) - own
    doubted = most_ahead >= params.top_p
    config = tokendraw.SamplerConfig(vocab_size=vocab, dtypes=[torch.bfloat16])
    sampler, out = tokendraw.create_sampler("cuda", config), tokendraw.SampleResult.empty(1, "cuda")
    zero = torch.zeros(1, dtype=torch.int64, device="cuda")
    for name, among in (
        ("kept, by the summaries", ~doubted),
        ("kept, once weighed", doubted & ~dropped),
        ("dropped, and drawn again", dropped),
    ):
        times = []
        for top_p in (1.0, params.top_p):
            settings = {"temperature": params.temperature, "top_p": top_p}
            columns = {key: torch.tensor([value], device="cuda") for key, value in settings.items()}
            batches = [
                tokendraw.Batch(slots=zero, steps=zero, seed=seed, **columns)
                for seed in among.nonzero()[:64]
            ]
            times.append(graph_us([partial(sampler.sample, row, b, out=out) for b in batches]))
        print(
            f"flat top-p, a winner {name}: {among.float().mean():.0%} of draws, "
            f"{times[1]:.1f} us, against {times[0]:.1f} without top-p"
        )


def memory(work: Workload) -> None:
    before = torch.cuda.memory_allocated()
    sampler = tokendraw.create_sampler("cuda", config_for(work))
    share = (torch.cuda.memory_allocated() - before) / work.logits[0].nbytes
    print(f"scratch with {sampler.config.features or 'no features'}: {share:.1%} of the logits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("logits", nargs="?")
    what.add_argument("--host", metavar="DEVICE")
    args = parser.parse_args()
    torch.manual_seed(0)
    host_work(args.host or "cuda")
    if args.host:
        return
    model_rows = torch.load(args.logits)
    for edits in (False, True):
        work = workload(model_rows, 256, 151_936, 1024, edits)
        memory(work)
        table_work(work)
    top_p_parts(model_rows)
    flat_top_p()
    growth(model_rows)


if __name__ == "__main__":
    main()
