"""An opt-in vLLM plugin that draws the tokens of its model runners through tokendraw."""

from ..seams import DriftError
from .coverage import find_drift
from .plugin import register, why_inactive

__all__ = ["DriftError", "find_drift", "register", "why_inactive"]
