import pytest
import torch

from .. import recipes
from ..layouts import LAYOUTS
from ..recipes import MEDIUM, SMALL

pytestmark = pytest.mark.tokendraw_capability("strides")


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_any_strides_give_the_same_tokens(subject, layout):
    rows, vocab_size = subject.size((22, MEDIUM), emulated=(2, 100))
    settings = recipes.mixed_settings(rows)
    for dtype in subject.size([torch.float32, subject.model_dtype], emulated=[subject.model_dtype]):
        logits = recipes.model_like(rows, vocab_size).to(subject.device, dtype)
        subject.expect(LAYOUTS[layout](logits), subject.tokens(logits, **settings), **settings)


def test_a_stride_of_zero_repeats_a_row_or_a_column(subject):
    rows = subject.size(22, emulated=2)
    settings = recipes.mixed_settings(rows)
    for shape in ((1, SMALL), (rows, 1)):
        logits = recipes.flat(*shape).to(subject.device).expand(rows, SMALL)
        subject.expect(logits, subject.tokens(logits.contiguous(), **settings), **settings)


@pytest.mark.parametrize("strides", [(2**30 + 16, 1), (1, 2**31 // 60)], ids=["rows", "columns"])
def test_offsets_past_2_to_the_31_are_reached(subject, strides):
    if subject.target.emulated:
        pytest.skip("an emulation may copy the whole allocation")
    try:  # 4 GiB of addresses, of which only a few pages are touched
        far = torch.empty_strided(
            (3, SMALL), strides, dtype=subject.model_dtype, device=subject.device
        )
    except RuntimeError as error:
        pytest.skip(f"no room for 2**31 logits: {error}")
    logits = torch.stack([recipes.row({token: 1, 0: -50}) for token in (60, 61, 62)])
    subject.expect(far.copy_(logits), [60, 61, 62], top_k=[0, 2, 0], top_p=[1.0, 1.0, 0.9])
