"""Runs code on CPU tensors under Gaudi's restrictions, for tests that have no card."""

from .device import MODES, Emulation
from .rules import EmulationError, Rule
from .sampler import EmulatedSampler

__all__ = ["MODES", "EmulatedSampler", "Emulation", "EmulationError", "Rule"]
