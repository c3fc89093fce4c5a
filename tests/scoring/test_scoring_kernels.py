"""What the conformance tests do not reach, on a machine with no GPU."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tokendraw.backends.portable.scoring import TorchScoring
from tokendraw.interface.scoring import Lists

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_the_triton_kernels_compile_with_wide_loads_and_no_atomics(fresh_python):
    pytest.importorskip("triton")
    kernels = json.loads(fresh_python(Path(__file__).with_name("compile_kernels.py"), 90))
    assert not any(kernel["atomics"] for kernel in kernels)
    wide = Counter(kernel["kernel"] for kernel in kernels if kernel["wide_loads"])
    assert list(wide.values()) == [2, 2, 1, 1], "each that reads a dense tile, or the head"


@pytest.mark.parametrize("add", [False, True])
def test_long_runs_and_short_ones_are_each_summed_once(add):
    pytest.importorskip("triton")
    from tokendraw.backends.cuda.scoring.operations import TUNING, CudaScoring

    sizes = torch.tensor(
        [0, TUNING.longest + 1, 0, TUNING.longest, 2 * TUNING.longest], device=DEVICE
    )
    table, starts = torch.randn(9, 5, device=DEVICE), sizes.cumsum(0)
    ids = torch.randint(-1, 10, (int(starts[-1]),), device=DEVICE).int()
    outs = torch.ones(2, 4, 5, device=DEVICE)
    for operations, out in zip((CudaScoring(), TorchScoring()), outs, strict=True):
        operations.weighted_sums(table, table.dtype, Lists(ids, starts), ids.cos(), out, add)
    torch.testing.assert_close(*outs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("first_id", "columns"), [(0, 1500), (101, 803)])
def test_lists_are_packed_as_numpy_packs_them_from_any_first_id(first_id, columns):
    pytest.importorskip("triton")
    from tokendraw.backends.cuda.scoring.operations import CudaScoring

    kept = torch.rand(4, 1500) < torch.tensor([[1], [0], [0.02], [0.6]])
    due = np.packbits(kept[:, first_id : first_id + columns].numpy(), 1, bitorder="little")
    kept = kept.to(DEVICE)
    lists = Lists(kept.nonzero()[:, 1].int(), F.pad(kept.sum(1).cumsum(0), (1, 0)))
    for operations in (CudaScoring(), TorchScoring()):
        out = kept.new_zeros(due.shape, dtype=torch.uint8)
        operations.pack(lists, first_id, columns, out)
        assert out.tolist() == due.tolist()


def test_lists_are_transposed_as_in_torch_with_ids_outside_a_shard():
    pytest.importorskip("triton")
    from tokendraw.backends.cuda.scoring.operations import CudaScoring

    kept = torch.rand(5, 600, device=DEVICE) < torch.tensor([[0], [1], [0], [0.1], [0]]).to(DEVICE)
    lists = Lists(kept.nonzero()[:, 1].int() - 40, F.pad(kept.sum(1).cumsum(0), (1, 0)))
    factors = torch.randn(len(lists.ids), device=DEVICE)
    for ids in (512, 768):
        both = (each.transpose(lists, factors, ids) for each in (CudaScoring(), TorchScoring()))
        torch.testing.assert_close(*both, rtol=0, atol=0)
