"""Writes what a release stores, for every later one to open.

Run it once for each release, with that release on the path:
    PYTHONPATH=<its checkout> python tests/stored/write_stored.py
"""

import json
import pickle
from pathlib import Path

import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.interface.generator import SeededGenerator

VOCAB, KEY = 21, 0x0123456789ABCDEF
SETTINGS = {
    "temperature": 0.75,
    "top_k": 12,
    "top_p": 0.875,
    "seed": 2**63 + 5,
    "presence_penalty": 0.5,
    "logit_bias": {3: -2.0},
    "banned_sequences": [[1, 2], [4]],
    "typical_p": 0.96875,
    "logprobs": 2,
    "logprob_token_ids": [5],
}
CONFIG = {
    "vocab_size": VOCAB,
    "max_requests": 2,
    "features": ["penalties", "bias", "constraints", "filters", "entropy", "masks", "speculation"],
    "max_history": 16,
    "max_banned_sequences": 2,
    "max_logprobs": 2,
    "max_logprob_token_ids": 1,
    "mask_width": 4,
    "max_drafts": 1,
}
MARKS = {
    "one key": {"key": KEY},
    "two keys": {"key": KEY, "alpha": 0.25, "context_width": 2, "deduplicate_contexts": "all"},
}


def logits(rows, columns=VOCAB):
    return (torch.arange(rows * columns) * 37 % 101).view(rows, columns) / 32


def draws(config, params):
    """A sample and a verification, for the given request and a greedy one."""
    sampler = tokendraw.create_sampler("cpu", config, backend="reference")
    table = RequestTable(config, "cpu", backend="reference")
    slots = [table.add(params, [1]), table.add(SamplingParams(temperature=0, seed=0), [1])]
    out = tokendraw.SampleResult.empty(2, "cpu", config)
    sampled = sampler.sample(logits(2), table.batch(slots), out=out)
    drafted = table.batch(slots, drafts=sampled.tokens[:, None].clone())
    return sampled, sampler.verify(logits(2).repeat_interleave(2, 0), drafted)


def plain_batch():
    slots = torch.arange(2)
    return tokendraw.Batch(slots=slots, steps=slots + 3, seed=slots - 7, top_k=slots.int() + 9)


def records():
    config, params = SamplerConfig(**CONFIG), SamplingParams(**SETTINGS)
    sampled, verified = draws(config, params)
    batch, plain = plain_batch(), SamplerConfig(vocab_size=VOCAB)
    samplers = {
        name: tokendraw.create_sampler("cpu", plain, backend=name)
        for name in ("reference", "portable", "cpu")
    }
    return {
        "params": params,
        "default params": SamplingParams(),
        "config": config,
        "marked config": SamplerConfig(vocab_size=VOCAB, watermark=Watermark(**MARKS["two keys"])),
        "result": sampled,
        "verification": verified,
        "masks": sampled.masks,
        "mask lists": tokendraw.HostMasks(sampled.masks).lists(),
        "batch": batch,
        "tokens of batch": samplers["reference"].sample(logits(2), batch).tokens.tolist(),
        "samplers": samplers,
        "generator": generator(),
        "generator state": generator().get_state(),
        "error": tokendraw.SamplingError("row 1 failed", {1: tokendraw.Status.NAN}),
    }


def generator():
    made = SeededGenerator(2**64 - 3, step=70_000)
    torch.randint(9, (5,), generator=made)
    return made


def marked_ids(mark):
    config = SamplerConfig(vocab_size=500, max_requests=1, watermark=mark, max_history=64)
    sampler = tokendraw.create_sampler("cpu", config, backend="reference")
    table = RequestTable(config, "cpu", backend="reference")
    batch, ids = table.batch([table.add(SamplingParams(seed=1), [1, 2])]), []
    for _ in range(48):
        result = sampler.sample(logits(1, 500), batch)
        table.commit(batch, result)
        ids.append(result.tokens.item())
    return ids


def main():
    folder = Path(__file__).with_name(tokendraw.__version__)
    folder.mkdir()  # never write over what a release stored
    stored = records()
    (folder / "records.pickle").write_bytes(pickle.dumps(stored))
    torch.save(stored, folder / "records.pt")
    texts = {}
    for name, settings in MARKS.items():
        ids = marked_ids(mark := Watermark(**settings))
        texts[name] = {"ids": ids, "p_value": tokendraw.detect(ids, mark).p_value}
    (folder / "marked.json").write_text(json.dumps(texts) + "\n")


if __name__ == "__main__":
    main()
