"""Time one vLLM engine's decode steps on a GPU, with the plugin's screen off and on in turn.

    python benchmarks/engine/screen.py LOGITS.pt 8B

The model has a Qwen3's shape and does all of its arithmetic. Its head is that of `../head.py`: the
logits are a real model's, and the screen's bound is as wide as on real heads.
"""

import argparse
import os
import sys
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import engine
import torch
from engine import MODEL, SHAPES, Setup, probe

sys.path.append(str(Path(__file__).parents[1]))
from head import SETTINGS, plant

BATCHES, CASES = [1, 16, 64], ["top-k, top-p", "greedy", "top-p"]
PAIRS, TURN, ROOM = 8, 8, 192  # of turns; steps; tokens for each request
SIDES = False, True
_screened_rows = 0


def start(logits: str, shape: str, options: dict[str, Any]) -> None:
    global _screened_rows
    os.environ["TOKENDRAW_VLLM_SCREEN"] = "1"
    engine.launch(Setup(shape, drafts=False, plugin=True), BATCHES, ROOM, options)
    probe("plant_head", *plant(torch.load(logits), MODEL["vocab_size"], SHAPES[shape][0]))
    probe("watch_sampler", True)
    _screened_rows = probe("screen_up_to", 0)
    print(f"{shape}: steps of up to {_screened_rows} rows are screened", flush=True)


def compare_texts(case: str, batch: int, tokens: int = 32) -> str:
    texts = []
    for on in SIDES:
        probe("screen_up_to", _screened_rows * on)
        engine.admit(SETTINGS[case], batch, tokens)
        texts.append(engine.finish())
    differing = sum(texts[0][i] != texts[1][i] for i in range(batch))
    return f"{case}: {differing} of {batch} texts of {tokens} tokens differ"


def time_steps(case: str, batch: int) -> str:
    engine.admit(SETTINGS[case], batch, ROOM)
    steps, hosts = ([], []), ([], [])
    for pair in range(PAIRS):
        for on in SIDES[:: (-1) ** pair]:
            probe("screen_up_to", _screened_rows * on)
            steps[on].append(engine.take_turn(TURN))
            hosts[on].append(probe("host_time")["host_us"])
    engine.step(1)
    assert engine.abort(batch)["ran_throughout"] == batch
    rates = " / ".join(f"{1000 * batch / median(side):.1f}" for side in steps)
    low, gain, high = quantiles(off / on for off, on in zip(*steps, strict=True))
    host = " / ".join(f"{median(side):.0f}" for side in hosts)
    return (
        f"{case}, batch {batch}: {rates} tokens a second, gain {gain:.3f} "
        f"(quartiles {low:.3f} and {high:.3f}); head and sampler on the host {host} us"
    )


def profile_steps(case: str, batch: int, steps: int = 4) -> str:
    """A profile leaves the process slower, so it comes last."""
    times = []
    for on in SIDES:
        probe("screen_up_to", _screened_rows * on)
        engine.admit(SETTINGS[case], batch, steps + 8)
        times.append(engine.profile_and_finish(steps)[0])
    own, whole = (" / ".join(f"{t[key]:.0f}" for t in times) for key in ("gpu_us", "step_gpu_us"))
    return f"{case}, batch {batch}: on the GPU, head and sampler {own} us, whole step {whole} us"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logits")
    parser.add_argument("shape", choices=SHAPES)
    args = parser.parse_args()
    start(args.logits, args.shape, {})
    for measure in compare_texts, time_steps, profile_steps:
        for name in CASES:
            for size in BATCHES:
                print(measure(name, size), flush=True)
    engine.stop()
