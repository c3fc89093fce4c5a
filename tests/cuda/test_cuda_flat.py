"""On flat logits, the summaries cannot tell whether top-p keeps a winner, and it is weighed."""

from dataclasses import replace

import pytest
import torch

import tokendraw
from tokendraw import Batch, SamplerConfig
from tokendraw.testing.judge import Judge

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
BACKEND, DEVICE = ("cuda", "cuda") if ON_GPU else ("cuda-emulated", "cpu")
VOCAB, ROWS = (151_936, 192) if ON_GPU else (8_192, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("levels", [1, 1000])
def test_top_p_cuts_flat_logits_where_the_reference_does(dtype, levels):
    """The cut is just past each winner or just short of it, among ties that include both zeros."""
    logits = torch.randn(ROWS, VOCAB, generator=torch.Generator().manual_seed(levels)) / 2
    logits = ((logits * levels).round() / levels).to(DEVICE, dtype)
    config = SamplerConfig(vocab_size=VOCAB, dtypes=[dtype])
    sampler = tokendraw.create_sampler(DEVICE, config, backend=BACKEND)
    rows, ids = torch.arange(ROWS, device=DEVICE), torch.arange(VOCAB, device=DEVICE)
    unfiltered = Batch(slots=rows, steps=rows, seed=rows)
    winners = sampler.sample(logits, unfiltered).tokens[:, None]
    own = logits.gather(1, winners)
    ahead = (logits > own) | (logits == own) & (ids < winners)
    mass = (logits.double().softmax(1) * ahead).sum(1)
    kept = rows % 2 == 0
    batch = replace(unfiltered, top_p=(mass + torch.where(kept, 3e-4, -3e-4)).clamp(0, 1).float())
    result = sampler.sample(logits, batch)
    assert torch.equal(result.tokens == winners[:, 0], kept | (mass == 0))
    assert not Judge(config, logits, batch).faults(result)
