"""An opt-in vLLM plugin that draws the tokens of both model runners through tokendraw."""

from .drift import DriftError, find_drift
from .plugin import register, why_inactive

__all__ = ["DriftError", "find_drift", "register", "why_inactive"]
