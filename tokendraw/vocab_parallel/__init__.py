"""Sampling from logits whose vocabulary is split across the ranks of a process group."""

from .ranks import RankError, Traffic
from .sampler import VocabParallelSampler

__all__ = ["RankError", "Traffic", "VocabParallelSampler"]
