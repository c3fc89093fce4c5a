"""What the conformance tests do not reach, on a machine with no GPU."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch

from tokendraw.backends.portable.scoring import TorchScoring
from tokendraw.interface.scoring import Lists


def test_the_triton_kernels_compile_with_wide_loads_and_no_atomics(fresh_python):
    pytest.importorskip("triton")
    kernels = json.loads(fresh_python(Path(__file__).with_name("compile_kernels.py"), 90))
    assert not any(kernel["atomics"] for kernel in kernels)
    wide = Counter(kernel["kernel"] for kernel in kernels if kernel["wide_loads"])
    assert list(wide.values()) == [2, 2, 1, 2], "each that reads a dense tile, or the head"


@pytest.mark.parametrize("add", [False, True])
def test_long_runs_and_short_ones_are_each_summed_once(add):
    pytest.importorskip("triton")
    from tokendraw.backends.cuda.scoring.operations import TUNING, CudaScoring

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = torch.tensor(
        [0, TUNING.longest + 1, 0, TUNING.longest, 2 * TUNING.longest], device=device
    )
    table, starts = torch.randn(9, 5, device=device), sizes.cumsum(0)
    ids = torch.randint(-1, 10, (int(starts[-1]),), device=device).int()
    outs = torch.ones(2, 4, 5, device=device)
    for operations, out in zip((CudaScoring(), TorchScoring()), outs, strict=True):
        operations.weighted_sums(table, table.dtype, Lists(ids, starts), ids.cos(), out, add)
    torch.testing.assert_close(*outs, rtol=1e-4, atol=1e-4)
