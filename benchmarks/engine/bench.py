"""Time vLLM's decode steps on a GPU, stock against the plugin, and check the plugin's outputs.

    python benchmarks/engine/bench.py LOGITS.pt OUT.json [--peers .peers]

The model has a Qwen3's shape and does all of its arithmetic, but its logits are rows of LOGITS.pt,
chosen by the last token. So they are a real model's, and exact in any batch, and the reference
backend can say what each request is due. The exit status is 1 if an output is wrong.
"""

import argparse
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import engine
import torch
from engine import BATCHES, DRAFTS, SHAPES, Setup, prompt_of
from probe import TABLE_ROWS, logits_table
from torch import Tensor

import tokendraw

TOP_P = {"temperature": 0.7, "top_p": 0.9}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3}
CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "top-p": TOP_P,
    "top-p, unseeded": TOP_P | {"seed": None},
    "edits": TOP_P | PENALTIES | {"top_k": 20, "logprobs": 5},
}
WITH_DRAFTS = ("top-p", "edits")
TURN, PROFILED = 8, 8  # steps
NAMES = "stock", "plugin"
Pair = dict[str, ProcessPoolExecutor]  # by name


def on_both(pair: Pair, function: Any, *args: Any) -> dict[str, Any]:
    futures = {name: process.submit(function, *args) for name, process in pair.items()}
    return {name: future.result() for name, future in futures.items()}


def time_steps(pair: Pair, cell: dict[str, Any]) -> None:
    """The two engines take short turns, so that a change in the host's speed hits both."""
    on_both(pair, engine.admit, CASES[cell["case"]], cell["batch"], 400)
    turns: dict[str, list[float]] = {name: [] for name in pair}
    for _ in range(4 if cell["drafts"] else 9):
        for name, process in pair.items():
            turns[name].append(process.submit(engine.take_turn, TURN).result())
    for name, host in on_both(pair, engine.abort, cell["batch"]).items():
        cell[name] = {"step_ms": statistics.median(turns[name]), "turns_ms": turns[name], **host}


def profile_steps(pair: Pair, cell: dict[str, Any], table: Tensor) -> None:
    """A profile leaves its process slower, so all of them come after the wall times."""
    settings, batch = CASES[cell["case"]], cell["batch"]
    tokens = (PROFILED + 8) * (1 + DRAFTS * cell["drafts"])  # so that none ends in the profile
    on_both(pair, engine.admit, settings, batch, tokens)
    for name, process in pair.items():
        times, outputs = process.submit(engine.profile_and_finish, PROFILED).result()
        cell[name] |= times
        if name == "plugin" and "seed" not in settings:
            checked = sorted({0, batch // 2, batch - 1})
            cell["checked"] = len(checked) * tokens
            cell["wrong"] = sum(count_wrong(table, settings, i, *outputs[i]) for i in checked)


def count_wrong(
    table: Tensor, settings: dict[str, Any], request: int, text: list[int], logprobs: Any
) -> int:
    """The steps whose token, logprobs or rank is not the reference's."""
    prompt, steps = prompt_of(request), len(text)
    due = tokendraw.sample(
        table[torch.tensor([prompt[-1], *text[:-1]]) % TABLE_ROWS],
        **settings,
        seed=request,
        prompt_ids=[prompt] * steps,
        output_ids=[text[:i] for i in range(steps)],
        logprobs_mode="vllm:raw_logprobs",
        backend="reference",
    )
    wrong = due.tokens.cpu() != torch.tensor(text)
    if due.logprobs is not None:
        scores = torch.cat([due.logprobs.chosen[:, None], due.logprobs.top], 1).cpu()
        wrong |= ((torch.tensor(logprobs[0]).view(steps, -1) - scores).abs() > 1e-4).any(1)
        wrong |= due.logprobs.rank.cpu() != torch.tensor(logprobs[1])
    return int(wrong.sum())


def show(cell: dict[str, Any]) -> None:
    stock, plugin = cell["stock"], cell["plugin"]
    keys = [key for key in ("step_ms", "host_us", "gpu_us") if key in stock]
    figures = [f"{key} {stock[key]:.2f} / {plugin[key]:.2f}" for key in keys]
    print(
        cell["shape"], cell["case"], "drafts" * cell["drafts"], cell["batch"], *figures, sep=" | "
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logits")
    parser.add_argument("out", type=Path)
    parser.add_argument("--peers", default=".peers", help="for stock's FlashInfer")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--options", type=json.loads, default={}, help="JSON, for vllm.LLM")
    args = parser.parse_args()
    spawn, pairs, starts = multiprocessing.get_context("spawn"), {}, {}
    for kind in ((shape, drafts) for drafts in (False, True) for shape in args.shapes):
        pairs[kind] = {name: ProcessPoolExecutor(1, spawn) for name in NAMES}
        for name, process in pairs[kind].items():
            setup = Setup(*kind, plugin=name == "plugin")
            starts[setup] = process.submit(
                engine.start, setup, args.logits, args.peers, args.options
            )
    cells = [
        {"shape": shape, "drafts": drafts, "case": case, "batch": batch}
        for shape, drafts in pairs
        for case in (WITH_DRAFTS if drafts else CASES)
        for batch in BATCHES
    ]
    try:
        engines = [setup._asdict() | start.result() for setup, start in starts.items()]
        print(*engines, sep="\n")
        report = {"gpu": torch.cuda.get_device_name(), "engines": engines, "cells": cells}
        table = logits_table(args.logits, "cuda")
        for measure, more in ((time_steps, ()), (profile_steps, (table,))):
            for cell in cells:
                measure(pairs[cell["shape"], cell["drafts"]], cell, *more)
                show(cell)
                args.out.write_text(json.dumps(report))
    finally:
        for pair in pairs.values():
            for process in pair.values():
                process.submit(engine.stop)
    checked, wrong = (sum(cell.get(key, 0) for cell in cells) for key in ("checked", "wrong"))
    print(f"{wrong} of {checked} checked steps are wrong")
    crowded = [c for c in cells if min(c[name]["ran_throughout"] for name in NAMES) < c["batch"]]
    print(f"{len(crowded)} cells ran out of cache, and so timed a smaller batch")
    return int(wrong + len(crowded) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
