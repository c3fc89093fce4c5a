"""Tokens a second of a real model, sampled by tokendraw and by transformers in the same loop.

    python benchmarks/end_to_end.py MODEL [--device cuda] [--batches 1 64] [--json RESULTS.json]

MODEL is a folder or a name. Only decoding is timed, and each step reads its tokens back, as a
server that streams them would. The argmax column is the same loop with next to no sampling.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor

import tokendraw
from tokendraw import SamplingParams
from tokendraw.cli.model import Model

PROMPT = "The lighthouse keeper climbed the stairs one last time, and"
SETTINGS = {
    "top-p": SamplingParams(temperature=0.7, top_p=0.9),
    "top-k+top-p": SamplingParams(temperature=0.7, top_k=50, top_p=0.9),
}

Draw = Callable[[Tensor], Tensor]  # from logits to tokens
Prompts = list[list[int]]


def through_tokendraw(sampler: tokendraw.Sampler, params: SamplingParams, prompts: Prompts) -> Draw:
    table = tokendraw.RequestTable(sampler.config, sampler.device)
    batch = table.batch([table.add(params, prompt) for prompt in prompts])

    def draw(logits: Tensor) -> Tensor:
        result = sampler.sample(logits, batch)
        table.commit(batch, result)
        return result.tokens

    return draw


def through_transformers(params: SamplingParams, prompts: Prompts) -> Draw:
    """The steps of its `generate`. These processors do not look at the ids."""
    top_k = [transformers.TopKLogitsWarper(params.top_k)] if params.top_k else []
    processors = [
        transformers.TemperatureLogitsWarper(params.temperature),
        *top_k,
        transformers.TopPLogitsWarper(params.top_p),
    ]
    ids = torch.tensor(prompts)

    def draw(logits: Tensor) -> Tensor:
        scores = logits.float()
        for processor in processors:
            scores = processor(ids, scores)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]

    return draw


def through_argmax(params: SamplingParams, prompts: Prompts) -> Draw:
    return partial(torch.argmax, dim=1)


def tokens_per_second(model: Model, prompts: Prompts, draw: Draw, steps: int) -> float:
    tokens = draw(model.prefill(prompts))
    tokens.tolist()
    start = time.perf_counter()
    for _ in range(steps):
        tokens = draw(model.decode(tokens))
        tokens.tolist()
    return len(prompts) * steps / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", help="default: float32 on the CPU, else the model's own")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens", type=int, default=48, help="for each request, in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    model = Model(args.model, args.device, args.dtype)
    config = tokendraw.SamplerConfig(
        vocab_size=model.vocab_size, max_requests=max(args.batches), dtypes=[model.dtype]
    )
    routes = {
        "tokendraw": partial(through_tokendraw, tokendraw.create_sampler(args.device, config)),
        "transformers": through_transformers,
        "argmax": through_argmax,
    }
    print(f"{args.model}, {model.dtype} on {args.device}, transformers {transformers.__version__}")
    print(f"{'tokens a second':<24}", *(f"{name:>12}" for name in (*routes, "gain")))
    cells = []
    for rows in args.batches:
        prompts = [model.encode(PROMPT, raw=True)] * rows
        for setting, params in SETTINGS.items():
            # The routes take turns, so that drift hits all alike. The first round only warms up.
            rounds = [
                [
                    tokens_per_second(model, prompts, route(params, prompts), args.tokens)
                    for route in routes.values()
                ]
                for _ in range(args.rounds + 1)
            ][1:]
            rates = dict(
                zip(routes, map(statistics.median, zip(*rounds, strict=True)), strict=True)
            )
            cells.append({"batch": rows, "setting": setting, **rates})
            gain = f"{rates['tokendraw'] / rates['transformers']:11.2f}x"
            label = f"{setting}, batch {rows}"
            print(f"{label:<24}", *(f"{r:12,.0f}" for r in rates.values()), gain, flush=True)
    if args.json:
        args.json.write_text(json.dumps({"model": args.model, "cells": cells}, indent=1) + "\n")


if __name__ == "__main__":
    main()
