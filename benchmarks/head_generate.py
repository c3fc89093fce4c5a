"""Tokens a second of `tokendraw generate` and of transformers on the CPU, screened and not.

    python benchmarks/head_generate.py [MODEL ...] [--dtype float32] [--threads 1]

The two sides take turns, each with a whole text, and each counts at its median. The time includes
the prompt's, and leaves out making the copy.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

import tokendraw
from tokendraw.cli.generate import DEFAULT_MODEL, generate
from tokendraw.cli.model import Model
from tokendraw.integrations.transformers import enable

PROMPT, SETTINGS, TOKENS = "Once upon a time", {"temperature": 0.7, "top_k": 50, "top_p": 0.9}, 32
Side = Callable[[int], list[int]]  # from a seed to a text


def command(name: str, dtype: str, screen: bool) -> Side:
    model = Model(name, torch.device("cpu"), dtype)
    config = tokendraw.SamplerConfig(
        vocab_size=model.vocab_size, max_requests=1, dtypes=[model.dtype]
    )
    sampler, prompts = tokendraw.create_sampler("cpu", config), [model.encode(PROMPT, raw=True)]
    assert not screen or model.screen(sampler, "cpu")

    def run(seed: int) -> list[int]:
        params = tokendraw.SamplingParams(**SETTINGS, seed=seed)
        return [token for _, token in generate(model, sampler, prompts, params, TOKENS, ())][:-1]

    return run


def transformers(name: str, dtype: str, screen: bool) -> Side:
    ids = torch.tensor([Model(name, torch.device("cpu"), dtype).encode(PROMPT, raw=True)])
    model = enable(AutoModelForCausalLM.from_pretrained(name, dtype=dtype), screen=screen)
    options = {"do_sample": True, "max_new_tokens": TOKENS, "eos_token_id": None, **SETTINGS}
    return lambda seed: model.generate(ids, **options, seed=seed)[0, ids.shape[1] :].tolist()


def compare(sides: list[Side], turns: int) -> str:
    rates, texts = ([], []), ([], [])
    for side in sides:
        side(0)
    for turn in range(turns):
        for side in (0, 1)[:: (-1) ** turn]:
            start = time.perf_counter()
            texts[side].append(sides[side](turn))
            rates[side].append(len(texts[side][-1]) / (time.perf_counter() - start))
    gains = [screened / plain for plain, screened in zip(*rates, strict=True)]
    plain, screened = map(statistics.median, rates)
    return (
        f"{plain:.1f} / {screened:.1f} tokens a second, gain {statistics.median(gains):.2f} "
        f"({min(gains):.2f} to {max(gains):.2f}); {sum(map(list.__ne__, *texts))} texts differ"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL, "openai-community/gpt2"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    for model_name in args.models:
        for route in command, transformers:
            pair = [route(model_name, args.dtype, screen) for screen in (False, True)]
            print(f"{model_name}, {route.__name__}: {compare(pair, args.turns)}", flush=True)
