"""The contract as a pure function on JAX arrays. It loads no torch, and uses only public names."""

from .records import Logprobs, SampleResult
from .sampling import sample
from .seeds import split_seed

__all__ = ["Logprobs", "SampleResult", "sample", "split_seed"]
