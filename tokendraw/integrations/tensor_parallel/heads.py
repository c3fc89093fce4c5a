"""Finds how many heads an attention module has, which may differ from layer to layer."""

from torch import nn


def head_counts(module: nn.Module, width: int) -> list[int]:
    """The counts that a split of one of `module`'s projections must divide. Empty for an MLP."""
    if isinstance(size := getattr(module, "head_dim", None), int) and width % size == 0:
        return [width // size]
    config = getattr(module, "config", None)
    if config is None or "attention" not in type(module).__name__.lower():
        return []
    layer = getattr(module, "layer_idx", None)
    if layer is not None and getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[layer]
    counts: list[int] = []
    for name in ("num_attention_heads", "num_key_value_heads"):
        value = getattr(config, name, None)
        if isinstance(value, list | tuple):
            counts += value if layer is None else [value[layer]]
        elif value is not None:
            counts.append(value)
    return counts
