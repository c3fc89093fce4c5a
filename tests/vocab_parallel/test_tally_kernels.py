import math

import pytest
import torch

from tokendraw import select_backend
from tokendraw.interface.tally import DIGITS, Tally, from_keys, tally_with_torch, to_keys

TRITON = ("cuda", "cuda") if torch.cuda.is_available() else ("cuda-emulated", "cpu")
EDGES = [-math.inf, -3e38, -1.5, -1e-45, 0.0, 1e-45, 1.5, 3e38, math.inf]


def test_keys_keep_the_order_of_floats_and_give_them_back():
    values = torch.tensor(EDGES)
    assert ((to_keys(values).long() % 2**32).diff() > 0).all()
    assert torch.equal(from_keys(to_keys(values)), values)
    assert to_keys(torch.tensor(-0.0)) == to_keys(torch.tensor(0.0))


@pytest.mark.parametrize("weighed", [False, True])
@pytest.mark.parametrize("shift", [24, 16, 8, 0])
@pytest.mark.parametrize(("backend", "device"), [("cpu", "cpu"), TRITON])
def test_a_kernel_fills_the_bins_as_torch_does(backend, device, shift, weighed):
    if backend != "cpu":
        pytest.importorskip("triton")
    generator = torch.Generator().manual_seed(0)
    ranking = torch.randn(3, 1500, generator=generator)
    ranking[:, 100:900] = torch.tensor([[1.0], [-1.0], [0.0]]) * (1 + ranking[:, 100:900] * 2e-5)
    ranking[:, : len(EDGES) + 1] = torch.tensor([*EDGES, -0.0])
    levels = -9 * torch.rand(3, 1500, generator=generator) if weighed else None
    prefix = (to_keys(ranking[:, 500:501]).long() % 2**32 >> shift + 8 << shift + 8).int()
    due = Tally(ranking, levels, prefix, shift, torch.zeros(3, DIGITS, dtype=torch.int64))
    found = Tally._make(p.to(device, copy=True) if torch.is_tensor(p) else p for p in due)
    tally_with_torch(due)
    select_backend(device, backend=backend).tally(found)
    assert due.bins.any(1).all()
    torch.testing.assert_close(found.bins.cpu(), due.bins, rtol=1e-5 * weighed, atol=0)
