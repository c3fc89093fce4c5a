"""Compiles the CUDA screen for a GPU that need not be there, and prints the kernels' names."""

import torch
from triton.backends.compiler import GPUTarget

from tokendraw import SamplerConfig
from tokendraw.backends.cuda.head.variants import BLOCKS, variants
from tokendraw.interface.head import Projection

config = SamplerConfig(vocab_size=50_257, features=["bias", "grammar"])
weight = torch.empty(config.vocab_size, 1000, dtype=torch.bfloat16)
projection = Projection(
    weight=weight, bias=weight[0], scale=0.5, soft_cap=30.0, dtype=torch.float32
)
for name, variant in variants(projection, config, BLOCKS[0]).items():
    if variant.compile(GPUTarget("cuda", 90, 32)).asm["cubin"]:
        print(name)
