"""`tokendraw.vocab_parallel`, under the name that it had in release 0.1.0."""

import sys

from ..vocab_parallel import RankError, Traffic, VocabParallelSampler, ranks, sampler, slices

__all__ = ["RankError", "Traffic", "VocabParallelSampler"]

# That release's pickles name these modules.
sys.modules[f"{__name__}.ranks"] = ranks
sys.modules[f"{__name__}.sampler"] = sampler
sys.modules[f"{__name__}.slices"] = slices
