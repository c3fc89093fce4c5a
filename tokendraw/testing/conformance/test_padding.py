from math import inf, nan

import pytest
import torch
from torch.nn.functional import pad

from ... import Status
from .. import recipes
from ..recipes import SMALL, row

pytestmark = pytest.mark.tokendraw_capability("padding")


def test_padding_columns_are_never_drawn_or_counted(subject):
    rows = subject.size(66, emulated=4)
    logits, settings = recipes.flat(rows, 100), recipes.mixed_settings(rows)
    due = subject.tokens(logits, **settings)
    for filler in (1e4, nan, inf):
        subject.expect(pad(logits, (0, 28), value=filler), due, vocab_size=100, **settings)


def test_padding_columns_do_not_save_an_empty_row(subject):
    subject.expect(row({100: 0, 127: 0}, 128), 0, Status.EMPTY, vocab_size=100)


def test_a_padding_row_gets_token_zero_and_never_fails(subject):
    logits = torch.stack([row({5: 1}), row([nan]), row({5: 1}), row([])])
    subject.expect(logits, [0, 0, 5, 0], slots=[-1, -1, 1, -1], temperature=[nan, 1.0])
    subject.expect(torch.ones(1, SMALL), 0, slots=[-1], step=-1)
