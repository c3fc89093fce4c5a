"""Times a head against the matmul and `sampler.sample`, in CUDA graphs.

    python benchmarks/head.py LOGITS.pt    # from model_logits.py

The head is synthetic, and too large for the cache. Its hidden states give a real model's logits,
and are scaled so that the screen's bound is as wide as on a real head.
"""

import argparse
from collections.abc import Callable

import torch
from timing import graph_us
from torch import Tensor

import tokendraw
from tokendraw.interface.quantised import QuantisedHead

STATES = 64
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1.0},
    "min-p": {"temperature": 1.0, "min_p": 0.05},
    "top-k, top-p": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-p, hot": {"temperature": 1.0, "top_p": 0.95},
}


def plant(logits: Tensor, vocab: int, width: int, bound: float) -> tuple[Tensor, Tensor]:
    """A weight, and STATES hidden states at which it gives these logits."""
    device = logits.device
    torch.manual_seed(0)
    logits = logits.float() - logits.float().median(1, keepdim=True).values
    rare = logits.amin(1, keepdim=True).expand(-1, max(0, vocab - logits.shape[1]))
    logits = torch.cat([logits, rare], 1)[:, :vocab]
    # Rows that are used again are shifted, so that they share no likely token.
    due = torch.cat(
        [logits.roll(97 * turn, 1) for turn in range(STATES)][: -(-STATES // len(logits))]
    )
    hidden = torch.randn(STATES, width, device=device).bfloat16()
    weight = torch.randn(vocab, width, device=device).mul_(116 * bound / width)
    wide = hidden.float()
    weight.addmm_(due[:STATES].T - weight @ wide.T, torch.linalg.solve(wide @ wide.T, wide))
    return weight.bfloat16(), hidden


def typical_bound(weight: Tensor, hidden: Tensor) -> float:
    copy = QuantisedHead(weight, len(weight))
    copy.refresh()
    lower, upper = copy.intervals(hidden[:4])
    return (upper - lower).median().item() / 2


class Contest:
    def __init__(self, weight: Tensor, hidden: Tensor, rows: int, **options: object) -> None:
        self.weight, self.hidden, device = weight, hidden, weight.device
        self.config = tokendraw.SamplerConfig(
            vocab_size=len(weight), max_requests=rows, dtypes=[weight.dtype], **options
        )
        self.head = tokendraw.create_head(weight, self.config)
        self.sampler = tokendraw.create_sampler(device, self.config)

    def calls(self, rows: int, settings: dict) -> tuple[list[Callable], list[Callable]]:
        """The plain calls and the head's, over the hidden states and with fresh seeds."""
        device, plain, screened = self.weight.device, [], []
        out = tokendraw.SampleResult.empty(rows, device, self.config)
        for turn in range(32 if rows == 1 else 8):
            seeds = torch.arange(turn * rows, (turn + 1) * rows, device=device)
            slots, hidden = seeds - turn * rows, self.hidden[seeds % STATES]
            given = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, **settings}
            columns = {
                name: torch.full_like(
                    slots, value, dtype=torch.int32 if name == "top_k" else torch.float32
                )
                for name, value in given.items()
            }
            batch = tokendraw.Batch(slots=slots, steps=slots, seed=seeds, **columns)
            plain.append(
                lambda h=hidden, b=batch: self.sampler.sample(h @ self.weight.T, b, out=out)
            )
            screened.append(lambda h=hidden, b=batch: self.head.sample(h, b, out=out))
        return plain, screened

    def line(self, rows: int, names: list[str]) -> str:
        cells = []
        for name in names:
            plain, screened = (graph_us(calls, 3) for calls in self.calls(rows, SETTINGS[name]))
            cells.append(f"{name} {plain:.0f}/{screened:.1f} = {plain / screened:.2f}")
        return f"{list(self.weight.shape)} batch {rows}: " + "; ".join(cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits")
    parser.add_argument("--bound", type=float, default=0.9, help="in logits")
    options = parser.parse_args()
    model_logits = torch.load(options.logits).cuda()
    for shape in (151_936, 4096), (151_936, 1024), (262_144, 1152):
        contest = Contest(*plant(model_logits, *shape, options.bound), 1024)
        print(f"The bound is {typical_bound(contest.weight, contest.hidden):.2f}")
        for batch_size in 1, 4, 16, 64, 256, 1024:
            print(contest.line(batch_size, list(SETTINGS)), flush=True)
