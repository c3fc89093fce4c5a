"""Time tokendraw beside FlashInfer and vLLM on one GPU, check its tokens, and write JSON.

    python benchmarks/gpu.py LOGITS.pt RESULTS.json [--peers .peers]

`model_logits.py` and `pack_peers.py` make the inputs, and `report.py` reads the results.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import peers
import torch
import triton
from model_logits import resize
from ours import Ours
from timing import eager_us, graph_us
from torch import Tensor
from workload import (
    DRAFTS,
    INPUTS,
    SETTINGS,
    TOP_K,
    WORST,
    Workload,
    make_logits,
    with_edits,
    with_likely_edits,
)

BATCHES = (1, 8, 64, 256, 1024)
MAIN_VOCAB = 151_936

Builder = Callable[[Workload], peers.Routes]
Cell = tuple[str, Workload, list[Builder]]


def cells(kind: str, model_rows: Tensor, rows: int) -> Iterator[Cell]:
    logits, vocab = make_logits(kind, model_rows, rows), model_rows.shape[1]
    for name, params in SETTINGS.items():
        floor = [peers.read_once] if name == "greedy" else []
        yield name, Workload(logits, [params] * rows), [peers.vllm, peers.flashinfer, *floor]
    kinds = list(SETTINGS.values())
    mixed = [with_edits(kinds[(row + 3) % len(kinds)], vocab) for row in range(rows)]
    yield "mixed", Workload(logits, mixed), [peers.vllm]
    if kind != "model" or vocab != MAIN_VOCAB:
        return
    ordinary = SETTINGS["top-k+top-p"]
    yield (
        "edits",
        Workload(logits, [with_edits(ordinary, vocab) for _ in range(rows)]),
        [peers.vllm],
    )
    yield "likely edits", with_likely_edits(logits[0], ordinary), [peers.vllm]
    for name, params in (("watermark", SETTINGS["temperature"]), ("watermark+top-k", TOP_K)):
        yield name, Workload(logits, [params] * rows, watermark=True), [peers.vllm]
    for x in logits:
        x[-1] = 0
    yield "worst row", Workload(logits, [*[ordinary] * (rows - 1), WORST]), [peers.vllm]


def verification_cells(model_rows: Tensor, requests: int) -> Iterator[Cell]:
    logits = make_logits("model", model_rows, requests * (DRAFTS + 1))
    for name in ("temperature", "top-k+top-p"):
        params = [SETTINGS[name]] * requests
        yield f"verify {name}", Workload(logits, params, speculative=True), [peers.vllm]
        # One set of draft logits, close to the target's; so the target's rows do not change either.
        targets = logits[0].view(requests, DRAFTS + 1, -1)[:, :DRAFTS]
        drafts = (targets + torch.randn_like(targets) / 2) / params[0].temperature
        same = [logits[0].clone() for _ in range(INPUTS)]
        work = Workload(same, params, speculative=True, draft_logits=drafts)
        yield f"verify by rejection {name}", work, [peers.vllm]


def measure(kind: str, name: str, work: Workload, builders: list[Builder]) -> dict:
    ours = Ours(work)
    cell = {
        "logits": kind,
        "vocab": work.vocab,
        "batch": len(work.params),
        "setting": name,
        "mismatches": ours.mismatches(),
        "graph": {},
        "eager": {},
        "failed": {},
    }
    routes: peers.Routes = {"tokendraw": ours}
    for build in builders:
        routes |= build(work)
    for route, function in routes.items():
        calls = [partial(function, index) for index in range(INPUTS)]
        try:
            cell["graph"][route] = graph_us(calls)
            if len(work.params) == 1:
                cell["eager"][route] = eager_us(calls)
        except Exception as error:
            if route == "tokendraw":
                raise
            cell["failed"][route] = repr(error)[:300]
    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logits")
    parser.add_argument("results", type=Path)
    parser.add_argument("--peers", default=".peers")
    parser.add_argument("--vocabs", type=int, nargs="+", default=[MAIN_VOCAB, 32_000, 262_144])
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--settings", nargs="+", help="only these, such as top-p")
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.peers)
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    torch.manual_seed(0)
    results = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cells": [],
    }

    def record(kind: str, found: Iterator[Cell]) -> None:
        for cell in found:
            if arguments.settings and cell[0] not in arguments.settings:
                continue
            results["cells"].append(measured := measure(kind, *cell))
            times = " ".join(f"| {route} {us:.1f}" for route, us in measured["graph"].items())
            print(
                kind,
                measured["vocab"],
                measured["batch"],
                cell[0],
                times,
                *measured["failed"].values(),
            )
        arguments.results.write_text(json.dumps(results))
        torch.cuda.empty_cache()

    for vocab in arguments.vocabs:
        model_rows = resize(torch.load(arguments.logits), vocab).cuda()
        for kind in ("model", "flat") if vocab == MAIN_VOCAB else ("model",):
            for rows in arguments.batches:
                record(kind, cells(kind, model_rows, rows))
        if vocab == MAIN_VOCAB:
            record("model", verification_cells(model_rows, 64))


if __name__ == "__main__":
    main()
