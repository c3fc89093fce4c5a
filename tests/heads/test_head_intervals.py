"""The int8 copy's intervals hold every logit, and are not much wider than they must be."""

import pytest
import torch

from tokendraw.interface.quantised import QuantisedHead
from tokendraw.testing.heads import RECIPES


def intervals(weight, hidden):
    copy = QuantisedHead(weight, len(weight))
    copy.refresh()
    return copy.intervals(hidden)


def assert_held(weight, hidden):
    lower, upper = intervals(weight, hidden)
    products = hidden.float()[:, None, :] * weight.float()
    in_turn = torch.zeros_like(lower)
    for column in products.sort(2).values.unbind(2):  # an order in which rounding adds up
        in_turn += column
    for logits in (hidden.double() @ weight.double().T, products.sum(2), in_turn):
        unbounded = (lower == -torch.inf) & (upper == torch.inf)
        assert (((lower <= logits) & (logits <= upper)) | unbounded).all()


@pytest.mark.parametrize("width", [1, 5, 200])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_intervals_hold_on_hard_heads(recipe, width):
    for dtype in (torch.float16, torch.float32):
        assert_held(*(part.to(dtype) for part in RECIPES[recipe](300, width, 8)))


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("size", [1e-42, 1e-22, 1e-12, 1, 1e12, 1e22, 1e34])
def test_the_intervals_hold_at_any_magnitude(size, offset):
    dice = torch.Generator().manual_seed(0)
    weight, hidden = torch.randn(200, 3, generator=dice), torch.randn(90, 3, generator=dice)
    assert_held((weight + offset) * size, hidden * torch.logspace(-44, 38, 90)[:, None])


def test_a_state_along_a_tokens_error_all_but_reaches_the_bound():
    weight = torch.randn(500, 512, generator=torch.Generator().manual_seed(0))
    copy = QuantisedHead(weight, 500)
    copy.refresh()
    kept = copy.codes[:500] * copy.scales[:500, None]
    hidden = ((weight - copy.mean) / copy.columns - kept) / copy.columns
    lower, upper = (bound.diagonal() for bound in copy.intervals(hidden))
    used = ((hidden.double() * weight).sum(1) - lower) / (upper - lower) * 2 - 1
    assert 0.95 < used.max() <= 1
