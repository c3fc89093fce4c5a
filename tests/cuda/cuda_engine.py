"""The two configs that the GPU tests share, since each costs a compilation, and a small engine."""

import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SampleResult, SamplingParams
from tokendraw.testing import recipes

DEVICE = "cuda"
VOCAB = 151_936
FEATURES = {"plain": (), "serving": ("penalties", "bias", "logprobs")}


def config(name, requests=64):
    return SamplerConfig(
        vocab_size=VOCAB,
        max_requests=requests,
        dtypes=[torch.bfloat16],
        features=FEATURES[name],
        max_history=1024,
    )


def model_logits(rows, salt=0):
    return recipes.model_like(rows, VOCAB, salt).to(DEVICE, torch.bfloat16)


def params(name, number):
    """Goes through every filter as `number` rises."""
    settings = {k: v[0] for k, v in recipes.mixed_settings(1, number).items() if k != "step"}
    if name == "serving" and number % 3:
        settings |= {"frequency_penalty": 0.5, "logit_bias": {number: 2.0}, "logprobs": number % 6}
    return SamplingParams(**settings)


class Engine:
    """A warm sampler and its table, with one batch of running requests."""

    def __init__(self, name, rows=12, first=0):
        self.name, self.config = name, config(name, max(rows, 64))
        self.sampler = tokendraw.create_sampler(DEVICE, self.config, backend="cuda")
        self.report = self.sampler.warmup()
        self.table = RequestTable(self.config, DEVICE)
        self.slots = [self.add(first + row) for row in range(rows)]
        self.batch = self.table.batch(self.slots)
        self.out = SampleResult.empty(rows, DEVICE, self.config)

    def add(self, number):
        return self.table.add(params(self.name, number), range(number % 50))

    def step(self, logits):
        self.sampler.sample(logits, self.batch, out=self.out)
        self.table.commit(self.batch, self.out)
        return self.out.tokens
