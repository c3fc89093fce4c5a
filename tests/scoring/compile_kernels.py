"""Compiles the scoring kernels for a GPU that need not be there, and prints what their PTX does."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokendraw.backends.cuda.scoring.operations import CudaScoring
from tokendraw.interface.scoring import Lists, Reading, Tile

compiled = []


def compile_only(kernel, grid):
    return lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))


def launch_each():
    operations, reals = CudaScoring(), torch.zeros(2, 4)
    logits, kept = torch.zeros(2, 4096, dtype=torch.bfloat16), torch.zeros(2, 512).byte()
    lists = Lists(torch.zeros(999, dtype=torch.int32), torch.tensor([0, 1, 999]))
    reading = Reading(reals, reals.long(), reals)
    for tile, extra in (
        (Tile(logits, reals, 1.0, None), None),
        (Tile(logits, reals, 0.5, 30.0, kept=kept), reals),
        (Tile(logits[0], reals, 1.0, None, lists=lists), reals),
    ):
        operations.pick(tile, reading.picks)
        operations.summarize(tile, extra, None if tile.lists else extra)
        operations.finish(reading, reals, tile.scale, tile.cap, 4096)
        operations.differentiate(tile, reading, reals, extra, tile.logits)
    operations.pack(lists, 0, 4096, kept)
    operations.kept_logits(logits, logits, logits[0], lists, logits[1])
    operations.transpose(lists, lists.ids.float(), 2)
    operations.weighted_sums(logits, logits.dtype, lists, lists.ids.float(), logits, False)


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
