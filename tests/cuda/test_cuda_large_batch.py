import pytest
import torch
from cuda_engine import DEVICE, VOCAB, model_logits

import tokendraw
from tokendraw.testing.recipes import mixed_settings

pytestmark = pytest.mark.cuda

ROWS = 2**31 // VOCAB + 200
DISTINCT = 61  # a prime, so that an offset that wraps lands on other logits
PART = 1024


@pytest.mark.parametrize("transposed", [False, True])
def test_a_batch_of_more_than_2_to_the_31_logits_equals_its_parts(transposed):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 3 * ROWS * VOCAB:
        pytest.skip("needs 7 GB of free device memory")
    distinct, settings = model_logits(DISTINCT), mixed_settings(ROWS)
    distinct[::2, -1] = distinct[::2].amax(1)  # the farthest column must count too
    strides = (1, ROWS) if transposed else (VOCAB, 1)
    logits = torch.empty_strided((ROWS, VOCAB), strides, dtype=distinct.dtype, device=DEVICE)
    due = []
    for start in range(0, ROWS, PART):
        rows = slice(start, start + PART)
        part = distinct[torch.arange(ROWS, device=DEVICE)[rows] % DISTINCT]
        logits[rows] = part
        own = {name: values[rows] for name, values in settings.items()}
        due += tokendraw.sample(part, **own, backend="cuda").tokens.tolist()
    assert tokendraw.sample(logits, **settings, backend="cuda").tokens.tolist() == due
