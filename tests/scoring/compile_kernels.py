"""Compiles the scoring kernels for a GPU that need not be there, and prints what their PTX does."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokendraw.backends.cuda.scoring.operations import CudaScoring
from tokendraw.interface.scoring import Tile

compiled = []


def compile_only(kernel, grid):
    return lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))


def launch_each():
    operations, reals = CudaScoring(), torch.zeros(2, 4)
    logits, kept = torch.zeros(2, 4096, dtype=torch.bfloat16), torch.zeros(2, 512).byte()
    plain, full = Tile(logits, None, reals, 1.0, None), Tile(logits, kept, reals, 0.5, 30.0)
    for tile, extra in ((plain, None), (full, reals)):
        operations.summarize(tile, extra, extra)
        operations.differentiate(tile, reals, reals.long(), reals, reals, logits)
    ids, starts = torch.zeros(999, dtype=torch.int32), torch.tensor([0, 1, 999])
    operations.kept_logits(logits, logits, ids, starts)
    operations.weighted_sums(logits, logits.dtype, ids, ids.float(), starts, logits, False)


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = compile_only
    launch_each()
    facts = [
        {
            "kernel": kernel.name,
            "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])),
            "atomics": re.findall(r"\b(?:atom|red)\.\S+", kernel.asm["ptx"]),
        }
        for kernel in compiled
    ]
    print(json.dumps(facts))
