"""Measure what surrounds a call on the GPU: growth with size, the table's work, and memory.

python benchmarks/costs.py LOGITS.pt
python benchmarks/costs.py --host DEVICE  # only the host's time in the table, on any device
"""

import argparse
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
    table, slots = ours.table, ours.slots
    batch = table.batch(slots)
    steps = batch.steps.clone()
    prompt = work.history[0].numpy()
    turn = cycle([slots, slots[::-1]])

    def readmit(count: int) -> None:
        for slot, params in zip(slots[:count], work.params, strict=False):
            table.remove(slot)
            table.add(params, prompt)

    def turn_over(count: int) -> None:
        readmit(count)
        table.batch(slots, out=batch)  # sends what `add` left on the host

    calls = [partial(ours, index) for index in range(INPUTS)]
    times = {"sample, graph": graph_us(calls), "sample, eager": eager_us(calls)}
    commits = [partial(table.commit, batch, ours.out)] * INPUTS
    times |= {"commit, graph": graph_us(commits), "commit, eager": eager_us(commits)}
    assert (batch.steps > steps).all() and int(batch.steps.max()) < ours.config.max_history
    times["batch, same slots"] = eager_us([partial(table.batch, slots, out=batch)])
    times["batch, other slots"] = eager_us([lambda: table.batch(next(turn), out=batch)])
    times["batch, other slots, no out"] = eager_us([lambda: table.batch(next(turn))])
    times["remove and add one"] = eager_us([partial(readmit, 1)])
    for count in (1, 16):
        times[f"remove and add {count}, then batch"] = eager_us([partial(turn_over, count)])
    print(f"{ours.config.features or 'no features'}, {len(slots)} requests, us:")
    print("  " + "; ".join(f"{name} {us:.1f}" for name, us in times.items()))


def host_us(call: Callable[[], object], prepare: Callable[[], object], device: str) -> float:
    """The median time until `call` returns, with the device idle as it starts."""
    times = []
    for _ in range(300):
        prepare()
        if device != "cpu":
            torch.accelerator.synchronize()
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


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

    def turn_over() -> None:
        for slot in slots[:16]:
            table.remove(slot)
            table.add(params[slot], prompts[slot])
        table.batch(slots, out=batch)

    def renew_params() -> None:
        params[:16] = map(replace, params[:16])

    def vary_params() -> None:
        params[:16] = [replace(own, presence_penalty=torch.rand(()).item()) for own in params[:16]]

    def list_prompts() -> None:
        renew_params()
        prompts[:16] = [np.asarray(prompt).tolist() for prompt in prompts[:16]]

    print(f"the host's time with {requests} requests on {device}, us:")
    for name, call, prepare in (
        ("admit 16 with edits, then batch", turn_over, tuple),
        ("  with new SamplingParams", turn_over, renew_params),
        ("  with a new penalty in each", turn_over, vary_params),
        ("  with new SamplingParams and prompts in lists", turn_over, list_prompts),
        ("batch, same slots", lambda: table.batch(slots, out=batch), tuple),
        ("batch, other slots", lambda: table.batch(next(turn), out=batch), tuple),
        ("batch, other slots, no out", lambda: table.batch(next(turn)), tuple),
        (
            "  with drafts",
            lambda: table.batch(next(turn), drafts=drafts, draft_counts=counts),
            tuple,
        ),
        ("commit", lambda: table.commit(batch, result), tuple),
    ):
        print(f"  {name}: {host_us(call, prepare, device):.1f}")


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
    growth(model_rows)


if __name__ == "__main__":
    main()
