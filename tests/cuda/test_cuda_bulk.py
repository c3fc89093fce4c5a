import pytest
import torch
from cuda_engine import DEVICE, VOCAB

import tokendraw
from tokendraw.testing import recipes


@pytest.mark.cuda
@pytest.mark.parametrize("watermark", [None, tokendraw.Watermark(key=1)])
def test_the_bulk_variant_draws_what_small_batches_draw(watermark):
    distinct = torch.cat([recipe(16, VOCAB) for recipe in recipes.RECIPES.values()])
    logits = distinct.to(DEVICE, torch.bfloat16).repeat(16, 1)
    settings = recipes.mixed_settings(len(logits))
    del settings["step"]

    def tokens(rows):
        own = {name: values[rows] for name, values in settings.items()}
        return tokendraw.sample(logits[rows], output_ids=[3, 4], watermark=watermark, **own).tokens

    chunks = [slice(0, 1), *(slice(start, start + 93) for start in range(1, len(logits), 93))]
    assert tokens(slice(None)).tolist() == torch.cat([tokens(rows) for rows in chunks]).tolist()
