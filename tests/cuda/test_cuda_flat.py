"""On flat logits, the summaries cannot tell whether top-p keeps a winner, and it is weighed."""

import pytest
import torch

import tokendraw
from tokendraw import Batch, SamplerConfig
from tokendraw.testing.judge import Judge

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
BACKEND, DEVICE = ("cuda", "cuda") if ON_GPU else ("cuda-emulated", "cpu")
VOCAB, ROWS = (151_936, 192) if ON_GPU else (8_192, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("levels", [1, 1000])
def test_top_p_cuts_flat_logits_where_the_reference_does(dtype, levels):
    """With few levels the cut falls among thousands of ties, here of both zeros too."""
    logits = torch.randn(ROWS, VOCAB, generator=torch.Generator().manual_seed(levels)) / 2
    logits = ((logits * levels).round() / levels).to(DEVICE, dtype)
    rows = torch.arange(ROWS, device=DEVICE)
    top_p = torch.linspace(0.4, 0.8, ROWS, device=DEVICE)
    batch = Batch(slots=rows, steps=rows, seed=rows, top_p=top_p)
    config = SamplerConfig(vocab_size=VOCAB, dtypes=[dtype])
    result = tokendraw.create_sampler(DEVICE, config, backend=BACKEND).sample(logits, batch)
    assert not Judge(config, logits, batch).faults(result)
