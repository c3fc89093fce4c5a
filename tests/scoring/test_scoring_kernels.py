"""What the conformance tests do not reach, on a machine with no GPU."""

import json
from pathlib import Path

import pytest
import torch

from tokendraw.backends.portable.scoring import TorchScoring


def test_the_triton_kernels_compile_with_wide_loads_and_no_atomics(fresh_python):
    pytest.importorskip("triton")
    kernels = json.loads(fresh_python(Path(__file__).with_name("compile_kernels.py"), 90))
    assert len({kernel["kernel"] for kernel in kernels}) == 4
    assert all(kernel["wide_loads"] and not kernel["atomics"] for kernel in kernels)


@pytest.mark.parametrize("add", [False, True])
def test_long_runs_and_short_ones_are_each_summed_once(add):
    pytest.importorskip("triton")
    from tokendraw.backends.cuda.scoring.operations import TUNING, CudaScoring

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = torch.tensor([0, TUNING.long_run, 0, TUNING.long_run + 1, 2], device=device)
    table, starts = torch.randn(9, 5, device=device), sizes.cumsum(0)
    ids = torch.randint(-1, 10, (int(starts[-1]),), device=device).int()
    outs = torch.ones(2, 4, 5, device=device)
    for operations, out in zip((CudaScoring(), TorchScoring()), outs, strict=True):
        operations.weighted_sums(table, table.dtype, ids, ids.cos(), starts, out, add)
    torch.testing.assert_close(*outs, rtol=1e-4, atol=1e-4)
