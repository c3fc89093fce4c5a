"""The screen's kernels as variants, and their tilings."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from ....interface import quantised
from ....interface.config import SamplerConfig, dtype_name
from ....interface.head import Projection
from ..kernels.base.spec import Spec
from ..runtime.variants import Variant
from .kernels.arguments import CODE_TILE, HeadSpec
from .kernels.dense import dense_kernel
from .kernels.exact import pool_kernel
from .kernels.intervals import intervals_kernel, quantise_kernel
from .kernels.rescoring import rescoring_kernel
from .kernels.survey import survey_kernel

BLOCKS = (8, 16, 32, 64)  # a batch takes the least that holds it

_KERNELS = {
    "quantise": quantise_kernel,
    "intervals": intervals_kernel,
    "survey": survey_kernel,
    "rescoring": rescoring_kernel,
    "pool": pool_kernel,
    "dense": dense_kernel,
}
_TILING = ("block_tokens", "warps", "pipeline", "tokens_across")
_TILINGS = {
    8: (64, 4, 4, False),
    16: (64, 4, 4, False),
    32: (128, 4, 3, True),
    64: (128, 4, 3, True),
}
_POOLED = 4096  # weights that a program of `pool` holds at a time
_RESCORED = 65_536  # bytes of them, for one of `rescoring`


@dataclass(frozen=True)
class HeadVariant(Variant):
    spec: HeadSpec = HeadSpec()  # noqa: RUF009  (it is frozen)

    def __str__(self) -> str:
        rows = f", {self.spec.block_rows} rows" if self.spec.block_rows else ""
        return f"{self.kernel}[{dtype_name(self.dtype or torch.float32)}{rows}]"

    @property
    def function(self) -> Any:
        return _KERNELS[self.kernel]

    def options(self, spec: Spec, target: GPUTarget) -> dict[str, Any]:
        options = super().options(spec, target)
        if self.spec.block_rows:
            del options["maxnreg"]
        own = {"num_warps": self.spec.warps, "num_stages": self.spec.pipeline}
        return options | own | {"launch_pdl": spec.hopper}


def sources() -> list[Path]:
    """What the kernels take in, beside what the sampler's do. The tilings are in the spec."""
    return [*sorted(Path(__file__).parent.glob("kernels/*.py")), Path(quantised.__file__)]


@cache
def _fingerprint() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources())).hexdigest()


def variants(projection: Projection, config: SamplerConfig, block: int) -> dict[str, HeadVariant]:
    """The kernels for batches of up to `block` rows."""
    weight, vocab, sampler = projection.weight, config.vocab_size, Spec.of(config)
    width, dtype = weight.shape[1], weight.dtype
    quantise = HeadSpec(
        source=_fingerprint(), vocab=vocab, width=width, depth=width + -width % CODE_TILE.value
    )
    product = replace(
        quantise,
        weight_stride=weight.stride(0),
        wide=projection.dtype == torch.float32,
        has_bias=projection.bias is not None,
        scale=projection.scale,
        cap=projection.soft_cap or 0.0,
        keeps_lower=sampler.edited,
    )
    tiling: dict[str, Any] = dict(zip(_TILING, _TILINGS[block], strict=True))
    by_row = replace(product, **vars(replace(sampler, aligned=True)))
    specs = {
        "quantise": quantise,
        "intervals": replace(product, block_rows=block, **tiling),
        **({"survey": by_row} if sampler.edited else {}),
        "rescoring": replace(
            by_row,
            block_tokens=min(max(_RESCORED // (product.block_width * dtype.itemsize), 1), 8),
        ),
        "pool": replace(
            product,
            block_tokens=max(_POOLED // product.block_width, 1),
            warps=min(max(product.block_width // 1024, 4), 16),
        ),
        "dense": replace(
            product,
            block_rows=max(block, 16),
            block_tokens=128,
            block_depth=16 if dtype == torch.float32 else 128,
            warps=4,
            pipeline=3,
        ),
    }
    return {name: HeadVariant(name, spec, dtype) for name, spec in specs.items()}
