"""Measures a watermark on a real model: detection, false positives and distortion."""

import argparse
import random
from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats
from story_prompts import PROMPTS

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.cli.model import Model, load_tokenizer
from tokendraw.cli.options import choose_device

SETTINGS = [{"temperature": 1.0, "top_p": 0.95}, {"temperature": 0.7, "top_p": 0.9}]
THRESHOLDS = (0.1, 0.01, 0.001)
KEYS = random.Random(0)


def write(model: Model, settings: dict, keys: Sequence[int | None], length: int) -> list[list[int]]:
    """A text of exactly `length` tokens for each key, and an unmarked one for each None."""
    config = SamplerConfig(
        vocab_size=model.vocab_size,
        max_requests=len(keys),
        dtypes=[model.dtype],
        features=["constraints"],
        watermark=Watermark(key=0),
    )
    sampler, table = (
        tokendraw.create_sampler(model.device, config),
        RequestTable(config, model.device),
    )
    prompts = [model.encode(PROMPTS[row * 11 % len(PROMPTS)], raw=True) for row in range(len(keys))]
    slots = []
    for row, (key, prompt) in enumerate(zip(keys, prompts, strict=True)):
        table.rotate_watermark_key(key or 0)
        params = SamplingParams(
            seed=row, watermark=key is not None, banned_token_ids=model.stop_ids, **settings
        )
        slots.append(table.add(params, prompt))
    batch, logits, columns = table.batch(slots), model.prefill(prompts), []
    for _ in range(length):
        result = sampler.sample(logits, batch).check()
        table.commit(batch, result)
        columns.append(result.tokens)
        logits = model.decode(result.tokens)
    return torch.stack(columns, 1).tolist()


def report_detection(label: str, texts: Sequence, keys: Sequence[int], tokenizer: object) -> None:
    found = [
        tokendraw.detect(text, Watermark(key=key), tokenizer=tokenizer)
        for text, key in zip(texts, keys, strict=True)
    ]
    p_values = [detection.p_value for detection in found]
    print(
        f"  {label}: p < 0.001 for {sum(p < 0.001 for p in p_values)} of {len(texts)}; "
        f"median p {np.median(p_values):.0e}, highest {max(p_values):.0e}; "
        f"median tokens scored {np.median([d.num_scored_tokens for d in found]):.0f}"
    )


def report_false_positives(label: str, texts: Sequence[list[int]], keys_each: int) -> None:
    """Each test has a fresh key, which makes the tests independent."""
    p_values = np.array(
        [
            tokendraw.detect(text, Watermark(key=KEYS.getrandbits(64))).p_value
            for text in texts
            for _ in range(keys_each)
        ]
    )
    rates = ", ".join(f"{(p_values < limit).mean():.5f} under {limit}" for limit in THRESHOLDS)
    fit = stats.kstest(p_values, "uniform").pvalue
    print(f"{label}, {len(p_values)} tests: {rates}; Kolmogorov-Smirnov p {fit:.2f}")


def report_distortion(model: Model, prompt: str, text: list[int], keys: int) -> None:
    """Draw one position under many keys, and compare the counts with its probabilities."""
    ids = model.encode(prompt, raw=True)
    logits = model.prefill([ids + text])[:, : model.vocab_size].float()
    top = logits[0].topk(50)
    config = SamplerConfig(vocab_size=model.vocab_size, watermark=Watermark(key=0))
    sampler, counts = tokendraw.create_sampler(model.device, config), torch.zeros(model.vocab_size)
    for start in range(0, keys, config.max_requests):
        table, slots = RequestTable(config, model.device), []
        for _ in range(min(config.max_requests, keys - start)):
            table.rotate_watermark_key(KEYS.getrandbits(64))
            slots.append(table.add(SamplingParams(top_k=50, seed=0), ids, text))
        tokens = sampler.sample(logits.expand(len(slots), -1), table.batch(slots)).check().tokens
        counts += tokens.cpu().bincount(minlength=model.vocab_size)
    observed, expected = counts[top.indices.cpu()], top.values.cpu().double().softmax(0) * keys
    rare = expected < 5
    if rare.any():
        observed, expected = (
            torch.cat([t[~rare], t[rare].sum()[None]]) for t in (observed, expected)
        )
    p_value = stats.chisquare(observed.double(), expected).pvalue
    print(
        f"after {len(text)} tokens, {keys} keys, {len(expected)} bins: chi-square p {p_value:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--device")
    parser.add_argument("--texts", type=int, default=32, help="marked, for each setting")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--keys", type=int, default=8192, help="for each test of a distribution")
    args = parser.parse_args()
    model, tokenizer = (
        Model(args.model, choose_device(args.device), None),
        load_tokenizer(args.model),
    )

    marked, unmarked = [], []
    for settings in SETTINGS:
        keys = [KEYS.getrandbits(64) for _ in range(args.texts)]
        texts = write(model, settings, keys + [None] * (args.texts // 4), args.tokens)
        own, plain = texts[: args.texts], texts[args.texts :]
        print(settings)
        report_detection("ids", own, keys, tokenizer)
        report_detection("text", [model.text(ids) for ids in own], keys, tokenizer)
        marked += own
        unmarked += plain
    report_false_positives("unmarked text", unmarked, 2 * args.keys // len(unmarked))
    report_false_positives("a wrong key", marked, 2 * args.keys // len(marked))
    for length in (0, 10, 50):
        report_distortion(model, PROMPTS[0], marked[0][:length], args.keys)


if __name__ == "__main__":
    main()
