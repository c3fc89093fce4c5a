"""Makes `model.generate` of a transformers model draw its tokens through tokendraw."""

from .generation import disable, enable

__all__ = ["disable", "enable"]
