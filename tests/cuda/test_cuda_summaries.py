"""The scan against its twin in torch, so that a fault there is not taken for a route's."""

import math

import pytest
import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams
from tokendraw.testing import recipes

pytest.importorskip("triton")

from tokendraw.backends.cuda.summaries import VIEWS, summarise

ON_GPU = torch.cuda.is_available()
BACKEND, DEVICE = ("cuda", "cuda") if ON_GPU else ("cuda-emulated", "cpu")
VOCAB = 151_936 if ON_GPU else 1_000


def expect(sampler, view, due, rows):
    for name, part in VIEWS[view].items():
        wanted = getattr(due, name)
        found = sampler._workspace.by_row(part)[rows, : wanted.shape[1]]
        error = 0 if name in ("maxima", "finite") else 2e-5
        torch.testing.assert_close(found, wanted, rtol=error, atol=error, msg=f"{view} {name}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_scan_stores_what_its_twin_computes(dtype):
    features = ["bias", "filters", "logprobs", "entropy", "rejection"]
    config = SamplerConfig(vocab_size=VOCAB, dtypes=[dtype], features=features, max_drafts=1)
    sampler = tokendraw.create_sampler(DEVICE, config, backend=BACKEND)
    table = RequestTable(config, DEVICE, backend=BACKEND)
    bias = {5: 30.0, 700: -2.5}
    params = SamplingParams(
        temperature=0.7, typical_p=0.9, top_n_sigma=9, logit_bias=bias, logprobs=0
    )
    batch = table.batch([table.add(params)], drafts=torch.tensor([[5]], device=DEVICE))
    logits = recipes.model_like(2, VOCAB).to(DEVICE, dtype)
    logits[:, 100:300] = -math.inf  # two whole groups, and parts of two more
    proposal = recipes.model_like(1, VOCAB, salt=1).to(DEVICE, dtype)
    sampler.verify(logits, batch, draft_logits=proposal[None]).check()

    edited = logits.to(torch.float32, copy=True)
    edited[:, list(bias)] += torch.tensor(list(bias.values()), device=DEVICE)
    expect(sampler, "draw", summarise(edited, 0.7), slice(2))
    expect(sampler, "report", summarise(logits), slice(2))
    expect(sampler, "draft", summarise(proposal), slice(1))
