"""Times a head against the matmul and `sampler.sample`, in CUDA graphs.

    python benchmarks/head.py LOGITS.pt    # from model_logits.py

The head is synthetic, and too large for the cache. Its hidden states give a real model's logits,
and its weights are scaled so that the screen's bound is as wide as on real heads. FlashSampling
runs too, if `fused_mm_sampling` is installed.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from timing import eager_us, graph_us
from torch import Tensor

import tokendraw
from tokendraw.interface.quantised import sum_error

STATES = 64
SHAPES = (151_936, 4096), (151_936, 1024), (262_144, 1152)
BOUND = 0.031  # in logits, times the root of the width: the mean of three small models' heads
CHAT = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1.0},
    "min-p": {"temperature": 1.0, "min_p": 0.05},
    "top-k, top-p": CHAT,
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-p at 1": {"temperature": 1.0, "top_p": 0.95},
}
HARD_SETTINGS = {"top-k 1,000": {"top_k": 1000}, "top-p at 2": {"temperature": 2.0, "top_p": 0.95}}
FEATURES = {
    "penalties": {**CHAT, "repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "constraints": {**CHAT, "banned_token_ids": range(100, 200)},
    "logprobs": {**CHAT, "logprobs": 5},
}
Calls = list[Callable[[], tokendraw.SampleResult]]


def plant(logits: Tensor, vocab: int, width: int, bound: float = BOUND) -> tuple[Tensor, Tensor]:
    """A weight, and STATES hidden states at which it gives these logits."""
    torch.manual_seed(0)
    logits = logits.float() - logits.float().median(1, keepdim=True).values
    rare = logits.amin(1, keepdim=True).expand(-1, max(0, vocab - logits.shape[1]))
    logits = torch.cat([logits, rare], 1)[:, :vocab]
    # Rows that are used again are shifted, so that they share no likely token.
    due = torch.cat([logits.roll(97 * turn, 1) for turn in range(-(-STATES // len(logits)))])
    hidden = torch.randn(STATES, width, device=logits.device).bfloat16()
    # For normal weights, the bound is about a hundredth of |hidden| |weight|.
    weight = torch.randn(vocab, width, device=logits.device).mul_(100 * bound / math.sqrt(width))
    wide = hidden.float()
    weight.addmm_(due[:STATES].T - weight @ wide.T, torch.linalg.solve(wide @ wide.T, wide))
    return weight.bfloat16(), hidden


class Contest:
    def __init__(self, weight: Tensor, hidden: Tensor, rows: int, features: tuple = ()) -> None:
        self.weight, self.hidden = weight, hidden
        self.config = tokendraw.SamplerConfig(
            vocab_size=len(weight), max_requests=rows, dtypes=[weight.dtype], features=features
        )
        self.head = tokendraw.create_head(weight, self.config)
        self.sampler = tokendraw.create_sampler(weight.device, self.config)

    def calls(self, rows: int, settings: dict) -> tuple[Calls, Calls]:
        """The plain calls and the head's. Each has its own hidden states and noise."""
        device, plain, screened = self.weight.device, [], []
        table = tokendraw.RequestTable(self.config, device)
        params = (tokendraw.SamplingParams(seed=seed, **settings) for seed in range(rows))
        first = table.batch([table.add(own, range(1000, 1200)) for own in params])
        out = tokendraw.SampleResult.empty(rows, device, self.config)
        for turn in range(128 if rows == 1 else 32 if rows <= STATES else 4):
            hidden = self.hidden[(torch.arange(rows, device=device) + turn * rows) % STATES]
            batch = replace(first, seed=first.seed + turn * rows)
            plain.append(partial(self._plain, hidden, batch, out))
            screened.append(partial(self.head.sample, hidden, batch, out=out))
        return plain[:32], screened

    def _plain(self, hidden: Tensor, batch: tokendraw.Batch, out: tokendraw.SampleResult):
        return self.sampler.sample(hidden @ self.weight.T, batch, out=out)

    def compare(self, rows: int, name: str, settings: dict, timer: Callable = graph_us) -> str:
        plain, screened = self.calls(rows, settings)
        pairs = zip(plain, screened, strict=False)
        differing = sum((a().tokens.clone() != b().tokens).sum() for a, b in pairs).item()
        timer(plain, 3)  # not counted: large batches heat the GPU until its clock falls
        before = timer(plain, 3)
        after = (timer(screened, 3) + timer(screened, 3)) / 2
        before = (before + timer(plain, 3)) / 2
        note = f" ({differing} of {rows * len(plain)} tokens differ)" if differing else ""
        return f"{name} {before:.1f}/{after:.1f} = {before / after:.2f}{note}"

    def report(self, rows: int, cases: dict[str, dict], timer: Callable = graph_us) -> None:
        cells = (self.compare(rows, name, settings, timer) for name, settings in cases.items())
        heading = f"{list(self.weight.shape)} batch {rows}, {timer.__name__}:"
        print(heading, "; ".join(cells), flush=True)


def flash_sampling_us(weight: Tensor, hidden: Tensor) -> float:
    """With a temperature of 1. It has no filters in this kernel, and one seed for a batch."""
    from fused_mm_sampling.core import fused_mm_sample_triton

    temperature = torch.ones((), device=weight.device)
    return graph_us([partial(fused_mm_sample_triton, weight, hidden, 1, temperature, 3)] * 8, 3)


def report_agreement(contest: Contest, name: str, draws: int = 25_600) -> None:
    """Counts the tokens that the order of a sum changes. Each call scales its states anew."""
    (plain, *_), (screened, *_) = contest.calls(STATES, SETTINGS[name])
    (hidden, batch, _), differing = plain.args, 0
    for _ in range(draws // STATES):
        hidden.copy_(contest.hidden * (0.9 + 0.2 * torch.rand_like(hidden[:, :1])))
        batch.seed.add_(STATES)
        differing += (plain().tokens.clone() != screened().tokens).sum()
    print(f"{name}: {differing} of {draws} tokens differ", flush=True)


def report_rounding(weight: Tensor, hidden: Tensor) -> None:
    """The largest error of the likeliest tokens' float32 sums, as a share of its bound."""
    weight, hidden = weight[:16_384], hidden[:8]
    config = tokendraw.SamplerConfig(vocab_size=len(weight), max_requests=len(hidden))
    head = tokendraw.create_head(weight, config, dtype=torch.float32, screened_rows=len(hidden))
    table = tokendraw.RequestTable(config, weight.device)
    slots = [table.add(tokendraw.SamplingParams(top_k=50)) for _ in hidden]
    head.sample(hidden, table.batch(slots))
    exact, ids = (hidden.double() @ weight.double().T).topk(50)
    bound = sum_error(weight.shape[1]) * (hidden.float().abs() @ weight.float().abs().T)
    for name, found in ("matmul", head.logits(hidden)), ("screen", head._buffer):
        share = (found.gather(1, ids) - exact).abs() / bound.gather(1, ids)
        print(f"The {name} errs by {share.max():.1e} of the bound", flush=True)


def run(logits: Tensor, shape: tuple[int, int], bound: float) -> None:
    weight, hidden = plant(logits, *shape, bound)
    contest = Contest(weight, hidden, 1024)
    print(
        f"Batches of up to {contest.head.screened_rows} are screened. Times are plain/head, in us."
    )
    for rows in 1, 4, 16, 32, 64, 256, 1024:
        contest.report(rows, SETTINGS | HARD_SETTINGS)
    contest.report(1, SETTINGS, eager_us)
    for name in "greedy", "temperature", "top-k, top-p", "top-p":
        report_agreement(contest, name)
    report_rounding(weight, hidden)
    for feature, settings in FEATURES.items():
        contest = Contest(weight, hidden, 64, (feature,))
        for rows in 1, 16, 64:
            contest.report(rows, {feature: settings})
    if find_spec("fused_mm_sampling"):
        for rows in 1, 16, 64:
            print(f"FlashSampling, batch {rows}: {flash_sampling_us(weight, hidden[:rows]):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits")
    parser.add_argument("--bound", type=float, default=BOUND)
    options = parser.parse_args()
    for shape in SHAPES:
        run(torch.load(options.logits).cuda(), shape, options.bound)
