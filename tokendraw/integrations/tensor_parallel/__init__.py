"""Splits a transformers model across the ranks of a device mesh."""

from .loading import load_parallel, load_slices, meta_parameters
from .splitting import ParallelReport, parallelize

__all__ = ["ParallelReport", "load_parallel", "load_slices", "meta_parameters", "parallelize"]
