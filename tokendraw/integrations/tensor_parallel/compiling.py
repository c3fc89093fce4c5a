"""What keeps a model from going under `torch.compile`."""

from collections.abc import Mapping

from torch import nn


def compile_obstacles(model: nn.Module) -> tuple[str, ...]:
    """A sentence for each rotary embedding that branches on the positions' values."""
    obstacles = []
    for name, module in model.named_modules():
        declared = getattr(module, "rope_type", None)
        kinds = declared.values() if isinstance(declared, Mapping) else [declared]  # by layer type
        obstacles += [
            f"{name} has {kind} RoPE scaling, which picks its frequencies on the host at each step"
            for kind in dict.fromkeys(kinds)
            if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")
        ]
    return tuple(obstacles)
