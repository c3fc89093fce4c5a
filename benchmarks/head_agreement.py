"""Counts the rows that the CPU's screen rescores, and the tokens that differ from the matmul's.

    python benchmarks/head_agreement.py HEADS.pt [--seeds 6]    # from head_states.py

It also measures how far the order of a sum moves a logit, beside the bound on that, and how much
of each interval the true logit uses.
"""

import argparse

import torch
from head_cpu import SETTINGS

import tokendraw
from tokendraw.interface.quantised import QuantisedHead, sum_error

KINDS = list(SETTINGS)[:6]


def count_draws(weight, states, seeds: int) -> None:
    config = tokendraw.SamplerConfig(vocab_size=len(weight), max_requests=1, dtypes=[weight.dtype])
    head, sampler = tokendraw.create_head(weight, config), tokendraw.create_sampler("cpu", config)
    table, screen = tokendraw.RequestTable(config, "cpu"), head._screen
    rescored, differing = {kind: [] for kind in KINDS}, dict.fromkeys(KINDS, 0)
    moved = compared = outside = seed = 0
    for hidden in states.split(1):
        logits = head.logits(hidden)
        for kind in KINDS:
            for _ in range(1 if kind == "greedy" else seeds):  # a seed would only repeat the draw
                slot = table.add(
                    tokendraw.SamplingParams(**SETTINGS[kind], seed=(seed := seed + 1))
                )
                batch = table.batch([slot])
                found, due = head.sample(hidden, batch).check(), sampler.sample(logits, batch)
                differing[kind] += found.tokens.item() != due.tokens.item()
                rescored[kind].append(screen.job.rescored)
                table.remove(slot)
            if kind == "top-k, top-p":
                lower, upper = (screen._scratch[n][:1, : len(weight)] for n in ("lower", "upper"))
                exact = lower == upper
                moved, compared = moved + (upper != logits)[exact].sum(), compared + exact.sum()
                outside += ((logits < lower) | (logits > upper))[~exact].sum()
    for kind, counts in rescored.items():
        rows = torch.tensor(counts, dtype=torch.float64)
        print(
            f"  {kind}: {len(rows)} draws, {differing[kind]} differ; rows rescored: "
            f"median {rows.median():.0f}, 99th {rows.quantile(0.99):.0f}, mean {rows.mean():.0f}, "
            f"all of them in {(rows == len(weight)).sum()} draws"
        )
    print(f"  {moved} of {compared} exact logits are not torch's; {outside} left their intervals")


def measure_sums(weight, states) -> None:
    """Torch's float32 sums against float64's, in the order that it takes for one row."""
    copy = QuantisedHead(weight, len(weight))
    copy.refresh()
    weight, (lower, upper) = weight.float(), copy.intervals(states)
    true = states.double() @ weight.double().T
    error = (torch.stack([weight @ hidden for hidden in states.float()]) - true).abs()
    bound = sum_error(weight.shape[1]) * (states.float().abs() @ weight.abs().T)
    half = (upper - lower) / 2
    print(
        f"  a sum errs by {error.max():.1e} at most, and by {(error / bound).max():.2%} of its "
        f"bound; an interval is a median of +-{half.median():.2f}, of which the true logit uses "
        f"{((true - lower - half).abs() / half).max():.0%} at most",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("heads")
    parser.add_argument("--seeds", type=int, default=7, help="for each hidden state and setting")
    args = parser.parse_args()
    for name, tensors in torch.load(args.heads, mmap=True).items():
        for dtype in torch.float32, torch.bfloat16:
            weight, states = (tensor.to(dtype, copy=True) for tensor in tensors)
            print(f"{name} {dtype} {list(weight.shape)}, {len(states)} hidden states")
            count_draws(weight, states, args.seeds)
            measure_sums(weight, states[:64])
