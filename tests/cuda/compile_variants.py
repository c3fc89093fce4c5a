"""Compiles kernels for a GPU that need not be there, and prints each one's PTX target and size."""

import json
import re
import sys

import torch
from triton.backends.compiler import GPUTarget

from tokendraw import SamplerConfig, Watermark
from tokendraw.backends.cuda.runtime.variants import SELF_TEST, variants
from tokendraw.backends.cuda.slices import CudaSlice
from tokendraw.interface.features import EXTENSIONS, FEATURES


def config(**options):
    return SamplerConfig(vocab_size=151_936, dtypes=[torch.bfloat16], **options)


def plain():
    return [*variants(SamplerConfig(vocab_size=151_936)).values(), SELF_TEST]


def usual():
    """The layouts differ too little to compile each for every GPU."""
    return [v for v in plain() if v.kernel != "draw" or is_usual(v)]


def featured():
    """A draw with every feature is slow to compile, so one layout stands for all."""
    every = variants(config(features={*FEATURES, *EXTENSIONS} - {"watermark"})).values()
    return [v for v in every if v.kernel != "draw" or is_usual(v)]


def marked():
    """The watermark excludes the rejection rule, so it needs a config of its own."""
    every = variants(config(watermark=Watermark(key=1))).values()
    return [v for v in every if v.kernel != "draw" or is_usual(v)]


def sliced():
    """Vocabulary-parallel sampling, with all the features that it has."""
    features = {*FEATURES, *EXTENSIONS} - {"masks", "processors", "rejection", "speculation"}
    every = config(features=features, watermark=Watermark(key=1), max_requests=1)
    operations = CudaSlice(torch.device("cpu"), every, 37_984, 75_968)
    return operations.variants(torch.bfloat16, aligned=True).values()


def is_usual(variant):
    return variant.dtype == torch.bfloat16 and variant.spec.aligned and not variant.bulk


if __name__ == "__main__":
    chosen = {f.__name__: f for f in (plain, usual, featured, marked, sliced)}[sys.argv[1]]()
    name = sys.argv[2]
    target = GPUTarget("hip", name, 64) if "gfx" in name else GPUTarget("cuda", int(name[3:]), 32)
    built = {}
    for variant in chosen:
        code = variant.compile(target).asm
        if "ptx" in code:
            text, binary, found = code["ptx"], code["cubin"], r"\.target (sm_\d+)"
        else:
            text, binary, found = code["amdgcn"], code["hsaco"], r"amdgcn_target .*-(gfx\w+)"
        built[str(variant)] = {
            "kernel": variant.kernel,
            "target": re.search(found, text)[1],
            "bytes": len(binary),
            "float_atomics": re.findall(r"\b(?:(?:atom|red)\.|\w+_atomic_)\S*[._]b?f\d+\S*", text),
            "inline_assembly": "tt.elementwise_inline_asm" in code["ttir"],
        }
    print(json.dumps(built))
