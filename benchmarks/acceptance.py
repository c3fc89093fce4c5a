"""Measures how often each rule of verification accepts a real drafter's token.

The target writes the texts. At each position the drafter proposes a token, and both rules judge it.
"""

import argparse
import math

import torch
from story_prompts import PROMPTS

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams
from tokendraw.cli.model import Model
from tokendraw.cli.options import choose_device

SETTINGS = [{"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 0.3}]


def measure(target: Model, drafter: Model, settings: dict, texts: int, length: int) -> list[float]:
    """The share accepted by the coupled rule and by the classical one, and the latter's theory."""
    device, temperature = target.device, settings["temperature"]
    config = SamplerConfig(
        vocab_size=target.vocab_size,
        max_requests=texts,
        dtypes=[torch.float32],
        features=["rejection", "masks"],
    )
    sampler, table = tokendraw.create_sampler(device, config), RequestTable(config, device)
    prompts = [target.encode(PROMPTS[row * 11 % len(PROMPTS)], raw=True) for row in range(texts)]
    slots = [table.add(SamplingParams(seed=i, **settings), ids) for i, ids in enumerate(prompts)]
    batch, sums = table.batch(slots), torch.zeros(3, device=device)
    logits, draft_logits = target.prefill(prompts), drafter.prefill(prompts)
    for _ in range(length):
        own, draft = sampler.sample(logits, batch), sampler.sample(draft_logits, batch)
        wanted, proposed = (
            (values[:, : config.vocab_size] / temperature).where(result.masks.to_dense(), -math.inf)
            for values, result in ((logits, own), (draft_logits, draft))
        )
        judged = table.batch(slots, drafts=draft.tokens[:, None])
        rows = logits.repeat_interleave(2, 0)  # the bonus token is not used, so any logits serve
        coupled = sampler.verify(rows, judged).check()
        classical = sampler.verify(rows, judged, draft_logits=proposed[:, None]).check()
        overlap = torch.minimum(wanted.softmax(1), proposed.softmax(1)).sum()
        sums += torch.stack([(coupled.counts - 1).sum(), (classical.counts - 1).sum(), overlap])
        table.commit(batch, own)
        logits, draft_logits = target.decode(own.tokens), drafter.decode(own.tokens)
    return (sums / (texts * length)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="openai-community/gpt2")
    parser.add_argument("--drafter", default="distilbert/distilgpt2")
    parser.add_argument("--device")
    parser.add_argument("--texts", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    device = choose_device(args.device)
    target, drafter = (Model(name, device, "float32") for name in (args.target, args.drafter))
    print(f"{args.texts * args.tokens} positions for each setting")
    for settings in SETTINGS:
        coupled, classical, overlap = measure(target, drafter, settings, args.texts, args.tokens)
        print(
            f"{settings}: coupled {coupled:.3f}, classical {classical:.3f}, overlap {overlap:.3f}"
        )


if __name__ == "__main__":
    main()
