"""Count the draws on a model's logits in which a backend's token is not the reference's.

    python benchmarks/agreement.py LOGITS.pt [--device cuda] [--draws 1000000] [--vocab 49152]

`model_logits.py` makes the input. Settings are random, with each filter on in half of the rows.
The exit status is 1 if the contract's bound is broken: on how often, or on how near the ties are.
"""

import argparse
import math
import sys
import time
from dataclasses import replace

import torch
from torch import Tensor

import tokendraw
from tokendraw.backends.reference import contract
from tokendraw.interface.rows import row_settings
from tokendraw.testing.agreement import disagreements

DRAWS_PER_EXCEPTION = 100_000
STEPS = 16  # draws from one row under one setting, which share the reference's sort
DTYPES = ("bfloat16", "float32", "float16")


def random_batch(rows: int, device: torch.device) -> tokendraw.Batch:
    def between(low: float, high: float) -> Tensor:
        return torch.empty(rows).uniform_(low, high)

    def sometimes(values: Tensor, otherwise: float, share: float = 0.5) -> Tensor:
        return values.where(torch.rand(rows) < share, otherwise)

    columns = {
        "slots": torch.arange(rows),
        "steps": torch.randint(100_000, (rows,)),
        "seed": torch.randint(-(2**63), 2**63 - 1, (rows,)),
        "sample_index": torch.randint(4, (rows,), dtype=torch.int32),
        "temperature": sometimes(between(0.3, 1.8), 0, share=0.95),
        "top_k": sometimes((2 ** between(0, 12)).int(), 0),
        "top_p": sometimes(1 - 10 ** between(-2.5, -0.2), 1),
        "min_p": sometimes(10 ** between(-4, -0.5), 0),
    }
    return tokendraw.Batch(**{name: column.to(device) for name, column in columns.items()})


def reference_levels(logits: Tensor, batch: tokendraw.Batch) -> Tensor:
    """`(logit - max) / T` by id, and -inf outside the support."""
    settings = row_settings(batch, logits.shape[1])
    values, order = contract.ranked(logits)
    levels = contract.levels_of(values, settings.temperature)
    levels = levels.where(contract.support(values, settings), -math.inf)
    return torch.empty_like(levels).scatter_(1, order, levels)


def exceptions(sampler: tokendraw.Sampler, logits: Tensor) -> list[tuple[bool, str]]:
    """Draw `STEPS` times from each row. For each difference: is it a near-tie, and its story."""
    rows, vocab = logits.shape
    batch = random_batch(rows, logits.device)
    levels, found = reference_levels(logits, batch), []
    for _ in range(STEPS):
        batch.steps.add_(1)
        due = contract.race(levels, contract.noise(row_settings(batch, vocab), vocab))[:, 0]
        tokens = sampler.sample(logits, batch).check().tokens
        for row in (tokens != due).nonzero():
            alone = replace(batch, slots=row, steps=batch.steps[row])
            (case,) = disagreements(logits[row], alone, vocab, tokens[row])
            names = ("temperature", "top_k", "top_p", "min_p")
            settings = ", ".join(f"{name}={getattr(batch, name)[row].item():.6g}" for name in names)
            verdict = "a near-tie" if case.near_tie else "NOT a near-tie"
            story = f"token {case.token} for {case.expected} ({logits.dtype}, {settings})"
            found.append((case.near_tie, f"{story}: gap {case.gap:.1e}, {verdict}"))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logits")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", help="default: the best one for the device")
    parser.add_argument("--draws", type=int, default=100_000)
    parser.add_argument("--vocab", type=int, help="use only this many columns")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    recorded = torch.load(args.logits)[:, : args.vocab].to(args.device)
    rows = 4 if args.device.type == "cpu" else 512  # on a CPU, the reference then fits the cache
    config = tokendraw.SamplerConfig(vocab_size=recorded.shape[1], max_requests=rows)
    backend = tokendraw.select_backend(args.device, config, backend=args.backend).name
    sampler = tokendraw.create_sampler(args.device, config, backend=backend)

    rounds, verdicts, start = -(-args.draws // (rows * STEPS)), [], time.perf_counter()
    for turn in range(rounds):
        dtype = getattr(torch, args.dtypes[turn % len(args.dtypes)])
        logits = recorded[torch.randint(len(recorded), (rows,))].to(dtype)
        for near_tie, story in exceptions(sampler, logits):
            verdicts.append(near_tie)
            print(story, flush=True)
        if (turn + 1) % -(-rounds // 10) == 0:
            print(f"{(turn + 1) * rows * STEPS:,} draws", file=sys.stderr, flush=True)
    draws = rounds * rows * STEPS
    print(
        f"{backend} on {args.device}: {len(verdicts)} of {draws:,} draws differ from the "
        f"reference, {sum(verdicts)} of them near-ties ({len(recorded)} rows of "
        f"{config.vocab_size:,} logits, {time.perf_counter() - start:.0f} s)"
    )
    return int(not all(verdicts) or len(verdicts) * DRAWS_PER_EXCEPTION >= draws)


if __name__ == "__main__":
    sys.exit(main())
