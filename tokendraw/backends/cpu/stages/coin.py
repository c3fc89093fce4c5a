"""The contract's coins."""

from ..kernels.noise import noise_keys
from ..kernels.records import Draw
from ..simd.native import compiled


@compiled
def coin(draw: Draw, purpose: int) -> float:
    """A uniform in [0, 1) that float32 holds exactly."""
    return (noise_keys(draw.seed, draw.step, draw.sample_index, purpose).token_a >> 8) * 2.0**-24
