"""An SGLang plugin that adds `--sampling-backend tokendraw`."""

from ..seams import DriftError
from .plugin import register, why_inactive
from .seams import find_drift

__all__ = ["DriftError", "find_drift", "register", "why_inactive"]
